"""Qwen3-VL sees an image whole, at about its own size, and a video as pairs of frames that each follow their time."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from greenroom.messages.media import MediaKind, Span
from greenroom.models.config import Count, Natural, Positive, SmallCount, parse_config, read_config
from greenroom.models.processors.images import ImageSettings, read_image
from greenroom.models.processors.placeholders import find_runs, replace_marks
from greenroom.models.processors.processor import Arrays, MediaError, Prepared
from greenroom.models.processors.settings import read_settings
from greenroom.models.processors.videos import Timeline, read_frames, read_timeline

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

# A piece is encoded within one step, at a cost that grows with its square. 1920x1080 just fits, and more is shrunk.
MAX_PIECE_TOKENS = 2048
MAX_ASPECT_RATIO = 200

_START, _END = "<|vision_start|>", "<|vision_end|>"
_PLACEHOLDERS: dict[MediaKind, str] = {"image": "<|image_pad|>", "video": "<|video_pad|>"}


class _Rope(msgspec.Struct, frozen=True):
    rope_theta: Positive = 10_000.0


class VisionConfig(msgspec.Struct, frozen=True, kw_only=True):
    depth: SmallCount = 27
    hidden_size: Count = 1152
    intermediate_size: Count = 4304
    hidden_act: str = "gelu_pytorch_tanh"
    num_heads: Count = 16
    patch_size: SmallCount = 16
    temporal_patch_size: SmallCount = 2
    spatial_merge_size: SmallCount = 2
    num_position_embeddings: Count = 2304
    deepstack_visual_indexes: tuple[Natural, ...] = (8, 16, 24)
    rope_parameters: _Rope | None = None

    @property
    def rope_theta(self) -> float:
        return (self.rope_parameters or _Rope()).rope_theta

    @property
    def token_side_pixels(self) -> int:
        return self.patch_size * self.spatial_merge_size

    @property
    def token_patches(self) -> int:
        return self.spatial_merge_size**2


class Qwen3VlOuter(msgspec.Struct, frozen=True, kw_only=True):
    vision_config: VisionConfig | None = None
    image_token_id: Natural = 151_655
    video_token_id: Natural = 151_656


class _Area(msgspec.Struct, frozen=True):
    """Despite the names, the least and the most pixels. A video's are those of all its chosen frames together."""

    shortest_edge: Count = 1 << 16
    longest_edge: Count = 1 << 24


class _ImageSettings(ImageSettings, frozen=True, kw_only=True):
    size: _Area = _Area()
    min_pixels: Count | None = None
    max_pixels: Count | None = None

    @property
    def area(self) -> _Area:
        return _Area(self.min_pixels or self.size.shortest_edge, self.max_pixels or self.size.longest_edge)


class _VideoSettings(ImageSettings, frozen=True, kw_only=True):
    size: _Area = _Area(128 << 10, 768 << 10)
    fps: Positive = 2
    num_frames: Count | None = None
    min_frames: Count = 4
    max_frames: Count = 768
    cap_pixels_per_frame: bool = False
    max_video_tokens: Count = 768  # For each frame, if they are capped.

    def choose(self, timeline: Timeline) -> list[int]:
        import numpy as np

        due = int(timeline.frames / timeline.rate_hz * self.fps)
        count = self.num_frames or min(max(due, self.min_frames), self.max_frames, timeline.frames)
        return [round(place) for place in np.linspace(0, timeline.frames - 1, count).tolist()]

    def area(self, frames: int, token_pixels: int) -> _Area:
        least, most = self.size.shortest_edge, self.size.longest_edge
        capped = frames * max(min(self.max_video_tokens * token_pixels, most // frames), int(least * 1.05))
        return _Area(least, capped if self.cap_pixels_per_frame else most)


def piece_name(piece: int) -> str:
    """Its array is [patch, channel, frame, pixel]. An image has one frame, which stands for all of a patch's."""
    return f"patches.{piece}"


class Qwen3VlProcessor:
    marks: Mapping[MediaKind, str] = {kind: _START + token + _END for kind, token in _PLACEHOLDERS.items()}
    reserved: Sequence[str] = (_START, _END, *_PLACEHOLDERS.values())

    def __init__(self, folder: Path) -> None:
        outer = parse_config(read_config(folder), Qwen3VlOuter)
        self._vision = outer.vision_config or VisionConfig()
        self._ids: dict[MediaKind, int] = {"image": outer.image_token_id, "video": outer.video_token_id}
        self._images = read_settings(folder, _ImageSettings)
        self._videos = read_settings(folder, _VideoSettings, "video_processor")

    def prepare(self, kind: MediaKind, path: Path) -> Arrays:
        return self._prepare_video(path) if kind == "video" else self._prepare_image(path)

    def expand(self, text: str, media: Sequence[Prepared]) -> str:
        for kind, mark in self.marks.items():
            text = replace_marks(text, mark, [self._text(kind, x.arrays) for x in media if x.medium.kind == kind])
        return text

    def spans(self, ids: Sequence[int], media: Sequence[Prepared]) -> tuple[Span, ...]:
        spans: list[Span] = []
        for kind, placeholder in self._ids.items():
            pieces = [span for x in media if x.medium.kind == kind for span in self._pieces(x)]
            starts = find_runs(ids, placeholder, [span.tokens for span in pieces])
            spans += (msgspec.structs.replace(span, start=at) for span, at in zip(pieces, starts, strict=True))
        return tuple(sorted(spans, key=lambda span: span.start))

    def _prepare_image(self, path: Path) -> Arrays:
        settings, image = self._images, read_image(path)
        size = _fitted("image", image.size, self._vision.token_side_pixels, settings.area)
        return self._arrays([self._patches([image.resize(size, settings.resample)])], size, settings)

    def _prepare_video(self, path: Path) -> Arrays:
        import numpy as np

        settings, side, depth = self._videos, self._vision.token_side_pixels, self._vision.temporal_patch_size
        timeline = read_timeline(path)
        numbers = settings.choose(timeline)
        area = settings.area(len(numbers), side**2)
        numbers += numbers[-1:] * (-len(numbers) % depth)
        frames = read_frames(path, numbers)
        first = next(frames)
        growth = max(1, side / min(first.size))
        size = _fitted("video", (int(first.width * growth), int(first.height * growth)), side, area, len(numbers))
        resized = (frame.resize(size, settings.resample) for frame in chain([first], frames))
        pieces = [self._patches(group) for group in iter(lambda: list(islice(resized, depth)), [])]
        seconds = np.reshape(numbers, (-1, depth)) / timeline.rate_hz
        return {**self._arrays(pieces, size, settings), "seconds": (seconds[:, 0] + seconds[:, -1]) / 2}

    def _patches(self, frames: Sequence["Image"]) -> "NDArray[Any]":
        """Token by token in reading order, and then likewise within each token."""
        import numpy as np

        side, merge, across = self._vision.patch_size, self._vision.spatial_merge_size, self._vision.token_side_pixels
        pixels = np.stack([np.asarray(frame) for frame in frames])
        cut = pixels.reshape(len(frames), -1, merge, side, frames[0].width // across, merge, side, 3)
        return cut.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(-1, 3, len(frames), side * side)

    def _arrays(self, pieces: Sequence["NDArray[Any]"], size: tuple[int, int], settings: ImageSettings) -> Arrays:
        """The grid is the number of pieces, and the rows and columns of each one's tokens."""
        import numpy as np

        columns, rows = (pixels // self._vision.token_side_pixels for pixels in size)
        patches = {piece_name(piece): array for piece, array in enumerate(pieces)}
        return patches | {"grid": np.array([len(pieces), rows, columns]), "levels": settings.levels()}

    def _text(self, kind: MediaKind, arrays: Arrays) -> str:
        piece = _START + _PLACEHOLDERS[kind] * int(arrays["grid"][1:].prod()) + _END
        return "".join(f"<{time:.1f} seconds>{piece}" for time in arrays["seconds"]) if kind == "video" else piece

    def _pieces(self, prepared: Prepared) -> Iterator[Span]:
        count, rows, columns = prepared.arrays["grid"].tolist()
        tokens, patches = rows * columns, rows * columns * self._vision.token_patches
        for piece in range(count):
            yield Span(0, tokens, digest=prepared.medium.digest, piece=piece, patches=patches, shape=(rows, columns))


def _fitted(kind: MediaKind, size: tuple[int, int], side: int, area: _Area, frames: int = 1) -> tuple[int, int]:
    """A width and a height in whole tokens. The arithmetic is rounded as in transformers, or a row could be lost."""
    if max(size) / min(size) > MAX_ASPECT_RATIO:
        raise MediaError(f"One side of the {kind} is more than {MAX_ASPECT_RATIO} times as long as the other.")

    def shrunk(excess: float) -> list[int]:
        return [max(1, math.floor(pixels / math.sqrt(excess) / side)) for pixels in size]

    tokens, frame_pixels = [round(pixels / side) for pixels in size], math.prod(size)
    if frames * math.prod(tokens) * side**2 > area.longest_edge:
        tokens = shrunk(frames * frame_pixels / area.longest_edge)
    elif frames * math.prod(tokens) * side**2 < area.shortest_edge:
        growth = math.sqrt(area.shortest_edge / (frames * frame_pixels))
        tokens = [math.ceil(pixels * growth / side) for pixels in size]
    if math.prod(tokens) > MAX_PIECE_TOKENS:
        tokens = shrunk(frame_pixels / (MAX_PIECE_TOKENS * side**2))
    return tokens[0] * side, tokens[1] * side
