"""From a client's file to an RGB image, and what image processors share."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from greenroom.models.processors.processor import MediaError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

MAX_PIXELS = 1 << 26  # A 64-megapixel photograph fits.
MAX_SIDE_PIXELS = 65_535  # Resizing takes memory in proportion to a side, however thin the image is.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

Filter = Annotated[int, msgspec.Meta(ge=0, le=5)]  # For resizing, as Pillow numbers them.
_PerChannel = float | tuple[float, float, float]


class ImageSettings(msgspec.Struct, frozen=True, kw_only=True):
    """What every image processor's config has."""

    resample: Filter = 3
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: _PerChannel = 0.5
    image_std: _PerChannel = 0.5

    def levels(self) -> "NDArray[Any]":
        """[byte, channel]: what a tower takes for each byte, so that pixels can be stored at a quarter of the size."""
        import numpy as np

        levels = np.arange(256.0).repeat(3).reshape(256, 3) * (self.rescale_factor if self.do_rescale else 1)
        mean, deviation = (self.image_mean, self.image_std) if self.do_normalize else (0, 1)
        return (levels.astype(np.float32) - np.array(mean, np.float32)) / np.array(deviation, np.float32)


def read_image(path: Path) -> "Image":
    """As a viewer shows it: upright, and on white where it is transparent. Of an animation, the first frame."""
    try:
        from PIL import Image, ImageOps, PngImagePlugin, UnidentifiedImageError
    except ImportError:
        raise MediaError("Reading images needs Pillow: in Greenroom's clone, pip install '.[images]'.") from None

    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # An editor's history can pass the usual 1 MB.
    with path.open("rb") as file:
        try:
            image = Image.open(file, formats=_FORMATS)
            _check_size(*image.size)
            image.load()
        except (MediaError, MemoryError):
            raise
        except UnidentifiedImageError:
            raise MediaError("The image is not a PNG, JPEG, WebP or GIF file, or its header is broken.") from None
        except (Image.DecompressionBombError, Image.DecompressionBombWarning):
            raise MediaError(f"The image has more than {MAX_PIXELS:,} pixels, which is the limit.") from None
        except Exception as error:  # Each of Pillow's decoders raises kinds of its own.
            raise MediaError(f"The image is broken or cut off: {str(error).rstrip('.')}.") from None
        with suppress(Exception):  # Many cameras and editors write faulty tags beside sound pixels.
            ImageOps.exif_transpose(image, in_place=True)
    return _on_white(_narrowed(image) if image.mode.startswith("I") else image)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE_PIXELS:
        raise MediaError(
            f"The image has {width} by {height} pixels, "
            f"and the limit is {MAX_PIXELS:,} in all and {MAX_SIDE_PIXELS:,} on a side."
        )


def _narrowed(image: "Image") -> "Image":
    """From 16 bits of grey to 8. Pillow would clip them, and so make nearly all of it white."""
    import numpy as np
    from PIL import Image

    grey = np.asarray(image)
    return Image.fromarray(np.where(grey == image.info.get("transparency", -1), 255, grey >> 8).astype(np.uint8))


def _on_white(image: "Image") -> "Image":
    from PIL import Image

    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
