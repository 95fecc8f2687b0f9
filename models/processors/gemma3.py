"""Gemma 3 sees an image as one tile. With pan and scan, it then sees a long one again in a few strips."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING

import msgspec

from greenroom.messages.media import MediaKind, Span
from greenroom.models.config import Count, Natural, Positive, SmallCount, parse_config, read_config
from greenroom.models.processors.images import Filter, ImageSettings, read_image
from greenroom.models.processors.placeholders import replace_marks
from greenroom.models.processors.processor import Arrays, Prepared
from greenroom.models.processors.settings import read_settings
from greenroom.models.processors.tiles import SiglipConfig, Tiling, count_tiles, tile_arrays

if TYPE_CHECKING:
    from PIL.Image import Image

_START, _PLACEHOLDER, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"


class Gemma3Outer(msgspec.Struct, frozen=True, kw_only=True):
    vision_config: SiglipConfig | None = None
    mm_tokens_per_image: Count = 256
    image_token_index: Natural = 262_144

    @property
    def tiling(self) -> Tiling:
        side_tokens = math.isqrt(self.mm_tokens_per_image)
        return Tiling(self.vision_config or SiglipConfig(), side_tokens, self.image_token_index, whole=True)


class _Settings(ImageSettings, frozen=True, kw_only=True):
    resample: Filter = 2
    do_pan_and_scan: bool = False
    pan_and_scan_min_crop_size: Count = 256
    pan_and_scan_max_num_crops: SmallCount = 4
    pan_and_scan_min_ratio_to_activate: Positive = 1.2


class Gemma3Processor:
    marks: Mapping[MediaKind, str] = MappingProxyType({"image": _START})
    reserved: Sequence[str] = (_START, _PLACEHOLDER)

    def __init__(self, folder: Path) -> None:
        self._tiling = parse_config(read_config(folder), Gemma3Outer).tiling
        self._settings = read_settings(folder, _Settings)

    def prepare(self, kind: MediaKind, path: Path) -> Arrays:
        settings, side, image = self._settings, self._tiling.vision.image_size, read_image(path)
        strips = self._strips(image) if settings.do_pan_and_scan else []
        tiles = [view.resize((side, side), settings.resample) for view in (image, *strips)]
        return tile_arrays(tiles, (1, len(strips)), settings)

    def expand(self, text: str, media: Sequence[Prepared]) -> str:
        return replace_marks(text, _START, [self._text(count_tiles(arrays) - 1) for _, arrays in media])

    def spans(self, ids: Sequence[int], media: Sequence[Prepared]) -> tuple[Span, ...]:
        return self._tiling.spans(ids, media)

    def _text(self, strips: int) -> str:
        tile = f"\n\n{_START}{_PLACEHOLDER * self._tiling.tokens}{_END}\n\n"
        if not strips:
            return tile
        crops = " ".join([tile] * strips)
        return f"Here is the original image {tile} and here are some crops to help you see better {crops}"

    def _strips(self, image: "Image") -> list["Image"]:
        """Each is about square."""
        settings, (width, height) = self._settings, image.size
        short, long, least = min(width, height), max(width, height), settings.pan_and_scan_min_crop_size
        count = min(max(2, min(int(long / short + 0.5), long // least)), settings.pan_and_scan_max_num_crops)
        length = math.ceil(long / count)
        if long / short < settings.pan_and_scan_min_ratio_to_activate or min(length, short) < least:
            return []
        ends = [(start, min(start + length, long)) for start in range(0, long, length)]
        return [image.crop((a, 0, b, height) if width >= height else (0, a, width, b)) for a, b in ends]
