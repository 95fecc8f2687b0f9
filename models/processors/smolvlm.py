"""SmolVLM and Idefics3 see an image as a grid of tiles, and then as one more that holds all of it."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import msgspec

from greenroom.messages.media import MediaKind, Span
from greenroom.models.config import Count, Natural, SmallCount, parse_config, read_config
from greenroom.models.errors import ModelError
from greenroom.models.processors.images import Filter, ImageSettings, read_image
from greenroom.models.processors.placeholders import replace_marks
from greenroom.models.processors.processor import Arrays, Prepared
from greenroom.models.processors.settings import read_settings
from greenroom.models.processors.tiles import SiglipConfig, Tiling, tile_arrays

_PLACEHOLDER, _BORDER = "<image>", "<fake_token_around_image>"
_MAX_EDGE_PIXELS = 4096


class _Vision(SiglipConfig, frozen=True, kw_only=True):
    hidden_size: Count = 1152
    num_attention_heads: Count = 16
    patch_size: SmallCount = 32


class SmolVlmOuter(msgspec.Struct, frozen=True, kw_only=True):
    vision_config: _Vision | None = None
    scale_factor: SmallCount = 2
    image_token_id: Natural = 128_257

    @property
    def tiling(self) -> Tiling:
        vision = self.vision_config or _Vision()
        return Tiling(vision, vision.side_patches // self.scale_factor, self.image_token_id)


class _Edge(msgspec.Struct, frozen=True):
    longest_edge: Count


class _Settings(ImageSettings, frozen=True, kw_only=True):
    resample: Filter = 1
    do_resize: bool = True
    do_image_splitting: bool = True
    size: _Edge | None = None
    max_image_size: _Edge | None = None


class SmolVlmProcessor:
    marks: Mapping[MediaKind, str] = MappingProxyType({"image": _PLACEHOLDER})
    reserved: Sequence[str] = (_PLACEHOLDER,)

    def __init__(self, folder: Path) -> None:
        self._tiling = parse_config(read_config(folder), SmolVlmOuter).tiling
        self._settings = settings = read_settings(folder, _Settings)
        self._side = side = self._tiling.vision.image_size
        self._longest = settings.size.longest_edge if settings.size else 4 * side
        if settings.max_image_size not in (None, _Edge(side)):
            raise ModelError(f"the image processor's max_image_size must be the tower's image_size, which is {side}")

    def prepare(self, kind: MediaKind, path: Path) -> Arrays:
        """It resizes up to three times over, since the model was trained on what comes of that."""
        settings, side, image = self._settings, self._side, read_image(path)
        if settings.do_resize:
            image = image.resize(_fitted(*image.size, self._longest), settings.resample)
        rows, columns = _grid(*image.size, side) if settings.do_image_splitting else (1, 1)
        image = image.resize((columns * side, rows * side), settings.resample)
        if rows * columns == 1:
            return tile_arrays([image], (0, 0), settings)
        corners = [(column * side, row * side) for row in range(rows) for column in range(columns)]
        parts = [image.crop((left, top, left + side, top + side)) for left, top in corners]
        return tile_arrays([*parts, image.resize((side, side), settings.resample)], (rows, columns), settings)

    def expand(self, text: str, media: Sequence[Prepared]) -> str:
        return replace_marks(text, _PLACEHOLDER, [self._text(*arrays["grid"]) for _, arrays in media])

    def spans(self, ids: Sequence[int], media: Sequence[Prepared]) -> tuple[Span, ...]:
        return self._tiling.spans(ids, media)

    def _text(self, rows: int, columns: int) -> str:
        def tile(label: str) -> str:
            return f"{_BORDER}<{label}>{_PLACEHOLDER * self._tiling.tokens}"

        lines = ["".join(tile(f"row_{y + 1}_col_{x + 1}") for x in range(columns)) for y in range(rows)]
        return ("\n".join(lines) + "\n\n" if lines else "") + tile("global-img") + _BORDER


def _fitted(width: int, height: int, longest: int) -> tuple[int, int]:
    """The other side is made even, unless the image must then shrink to the most that is allowed."""
    width, height = _scaled(width, height, longest, multiple=2)
    return _scaled(width, height, _MAX_EDGE_PIXELS) if max(width, height) > _MAX_EDGE_PIXELS else (width, height)


def _grid(width: int, height: int, side: int) -> tuple[int, int]:
    width, height = _scaled(width, height, math.ceil(max(width, height) / side) * side, multiple=side)
    return math.ceil(height / side), math.ceil(width / side)


def _scaled(width: int, height: int, longest: int, multiple: int = 1) -> tuple[int, int]:
    """The ratio is rounded as transformers rounds it, since a pixel more can mean a row of tiles more."""
    shortest = int(longest / (width / height) if width >= height else longest * (width / height))
    shortest = max(1, shortest + -shortest % multiple)
    return (longest, shortest) if width >= height else (shortest, longest)
