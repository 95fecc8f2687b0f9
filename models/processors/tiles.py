"""Images as square tiles of one size, which is all that a SigLIP tower takes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from greenroom.messages.media import Span
from greenroom.models.config import Count, Positive, SmallCount
from greenroom.models.processors.images import ImageSettings
from greenroom.models.processors.placeholders import find_runs
from greenroom.models.processors.processor import Arrays, Prepared

if TYPE_CHECKING:
    from PIL.Image import Image


class SiglipConfig(msgspec.Struct, frozen=True, kw_only=True):
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_hidden_layers: SmallCount = 12
    num_attention_heads: Count = 12
    image_size: SmallCount = 224
    patch_size: SmallCount = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6

    @property
    def side_patches(self) -> int:
        """Any pixels that are left over at the right and the bottom go unseen."""
        return self.image_size // self.patch_size


class Tiling(NamedTuple):
    """How a tile becomes tokens."""

    vision: SiglipConfig
    side_tokens: int
    placeholder: int
    whole: bool = False

    @property
    def patches(self) -> int:
        return self.vision.side_patches**2

    @property
    def tokens(self) -> int:
        return self.side_tokens**2

    def spans(self, ids: Sequence[int], media: Sequence[Prepared]) -> tuple[Span, ...]:
        tiles = [(medium.digest, tile) for medium, arrays in media for tile in range(count_tiles(arrays))]
        starts = find_runs(ids, self.placeholder, [self.tokens] * len(tiles))
        return tuple(
            Span(start, self.tokens, self.whole, digest, tile, self.patches)
            for start, (digest, tile) in zip(starts, tiles, strict=True)
        )


def tile_name(piece: int) -> str:
    return f"tile.{piece}"


def count_tiles(arrays: Arrays) -> int:
    return int(arrays["grid"].prod()) + 1


def tile_arrays(tiles: Sequence["Image"], grid: tuple[int, int], settings: ImageSettings) -> Arrays:
    """One of the tiles shows the whole image. The rest are its parts, in a grid of so many rows and columns."""
    import numpy as np

    pixels = {tile_name(piece): np.asarray(tile) for piece, tile in enumerate(tiles)}
    return pixels | {"grid": np.array(grid), "levels": settings.levels()}
