"""From a client's video to upright RGB frames. What it will cost is known before any is decoded."""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from greenroom.models.processors.containers import MAX_FRAME_PIXELS, open_stream
from greenroom.models.processors.processor import MediaError

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from PIL.Image import Image

MAX_SECONDS = 2 * 3600
MAX_FRAMES = 250_000
MAX_PIXELS = 20 * 10**9  # In all its frames, since each is needed to decode the next: 5 minutes of 1080p at 30 Hz.

_USUAL_RATE_HZ = 24.0  # What transformers assumes.


class Timeline(NamedTuple):
    frames: int
    rate_hz: float  # On average.


class _Pose(NamedTuple):
    """How a player shows a frame: it swaps the axes or not, and then steps down and across by 1 or -1."""

    swapped: bool = False
    down: int = 1
    across: int = 1


def read_timeline(path: Path) -> Timeline:
    """Counts packets, because many files don't state their length, and any may state it wrongly."""
    frames, starts, ends = 0, [], []
    with open_stream(path, "video") as (container, stream):
        video = cast("VideoStream", stream)
        for packet in container.demux(video):
            if packet.is_corrupt:
                raise MediaError("The video file is damaged or cut short.")
            frames += packet.size > 0  # Those that an edit has trimmed off are decoded too.
            _check(video.width, video.height, frames, frames * video.width * video.height)
            if packet.size and not packet.is_discard:
                starts.append(start := packet.pts if packet.pts is not None else packet.dts or 0)
                ends.append(start + (packet.duration or 0))
        if not starts:
            raise MediaError("The video has no frames.")
        if not video.width:  # FFmpeg wouldn't decode a frame to find out.
            raise MediaError(f"The video's frames are damaged, or past the limit of {MAX_FRAME_PIXELS:,} pixels.")
        last_start_s, end_s = (float((max(times) - min(starts)) * (video.time_base or 0)) for times in (starts, ends))
        timeline = Timeline(len(starts), _rate_hz(len(starts), last_start_s, end_s, float(video.average_rate or 0)))
    if timeline.frames / timeline.rate_hz > MAX_SECONDS:
        raise MediaError(f"The video is longer than the limit of {MAX_SECONDS:,} seconds.")
    return timeline


def read_frames(path: Path, numbers: Iterable[int]) -> Iterator["Image"]:
    """In order, and holding only one at a time. Some packets give no frame, so the last stands for any beyond it."""
    wanted, frame, pixels, pose = Counter(numbers), None, 0, _Pose()
    with open_stream(path, "video") as (container, stream):
        for number, frame in enumerate(container.decode(cast("VideoStream", stream))):
            pixels += frame.width * frame.height  # Frames can grow past the size that the file states.
            _check(frame.width, frame.height, number + 1, pixels)
            pose = pose if number else _pose(frame)
            if number in wanted:
                yield from [_upright(frame, pose)] * wanted.pop(number)
            if not wanted:
                return
        if frame is None:
            raise MediaError("The video has no frame that can be decoded.")
        yield from [_upright(frame, pose)] * wanted.total()


def _check(width: int, height: int, frames: int, pixels: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise MediaError(f"The video's frames are {width}x{height}, past the limit of {MAX_FRAME_PIXELS:,} pixels.")
    if frames > MAX_FRAMES:
        raise MediaError(f"The video has more than the limit of {MAX_FRAMES:,} frames.")
    if pixels > MAX_PIXELS:
        raise MediaError(f"The video's frames hold more than {MAX_PIXELS:,} pixels in all: shorten or shrink it.")


def _rate_hz(frames: int, last_start_s: float, end_s: float, stated_hz: float) -> float:
    """The stated rate is exact where times are rounded, but where the rate varies it may be far from the average."""
    if end_s <= 0 or last_start_s * stated_hz <= frames <= end_s * stated_hz + 1.5:
        return stated_hz or _USUAL_RATE_HZ
    return frames / end_s


def _pose(frame: "VideoFrame") -> _Pose:
    """PyAV's `rotation` would take a mirror image for one that is upside down."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return _Pose()
    x_by_x, y_by_x, _, x_by_y, y_by_y = struct.unpack_from("5i", bytes(matrix))
    swapped = abs(y_by_x) > abs(x_by_x)
    down, across = (y_by_x, x_by_y) if swapped else (y_by_y, x_by_x)
    return _Pose(swapped, -1 if down < 0 else 1, -1 if across < 0 else 1)


def _upright(frame: "VideoFrame", pose: _Pose) -> "Image":
    try:
        from PIL import Image
    except ImportError:
        raise MediaError("Reading video needs Pillow: in Greenroom's clone, pip install '.[video]'.") from None

    pixels = frame.reformat(format="rgb24", threads=1).to_ndarray()
    return Image.fromarray((pixels.swapaxes(0, 1) if pose.swapped else pixels)[:: pose.down, :: pose.across])
