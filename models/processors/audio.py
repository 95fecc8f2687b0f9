"""From an audio file to one channel of samples, at the rate that a model wants."""

from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray

from greenroom.models.processors.containers import open_stream
from greenroom.models.processors.processor import MediaError

if TYPE_CHECKING:
    from av import AudioFrame, Packet

Samples = NDArray[np.float64]

MAX_DURATION_S = 2 * 3600
MAX_SAMPLES = 1 << 31  # Over all channels. Silence compresses so well that a file's size bounds nothing.
SAMPLE_RATES_HZ = range(1000, 768_001)

_PIECE_SAMPLES = 1 << 16
_MOST_BAD_PACKETS = 16


def read_samples(path: Path, rate_hz: int) -> Iterator[Samples]:
    """A piece at a time, so that hours take little memory. Channels are averaged."""
    _refuse_if_plainly_long(path)
    with open_stream(path, "audio") as (container, stream):
        from av import AudioResampler

        frames = _within_limits(_decode(container.demux(stream)))
        # Files that were joined end to end may change their form midway, which one resampler can't follow.
        for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
            resampler = AudioResampler("flt", rate=rate_hz, frame_size=_PIECE_SAMPLES)
            for piece in chain.from_iterable(map(resampler.resample, chain(alike, [None]))):
                channels = piece.to_ndarray().reshape(piece.samples, -1)
                if not np.isfinite(channels).all():
                    raise MediaError("The audio has samples that are not finite numbers.")
                yield channels.mean(axis=1, dtype=np.float64)


def _refuse_if_plainly_long(path: Path) -> None:
    """Decoding hours takes far longer than counting packets, which is needed because a header may overstate."""
    with open_stream(path, "audio") as (container, stream):
        if stream.time_base and (container.duration or 0) > MAX_DURATION_S * 10**6:
            _check_duration(float(sum(packet.duration or 0 for packet in container.demux(stream)) * stream.time_base))


def _check_duration(duration_s: float) -> None:
    if duration_s > MAX_DURATION_S + 1:  # Codecs pad the end.
        raise MediaError(f"The audio is longer than the limit of {MAX_DURATION_S} seconds.")


def _decode(packets: Iterable["Packet[Any]"]) -> Iterator["AudioFrame"]:
    """Ordinary files have a few bad packets: a stray tag, or the last of a recording that was cut off."""
    from av import InvalidDataError

    bad_packets = 0
    for packet in packets:
        try:
            yield from cast("list[AudioFrame]", packet.decode())
        except InvalidDataError:
            if (bad_packets := bad_packets + 1) > _MOST_BAD_PACKETS:
                raise


def _within_limits(frames: Iterable["AudioFrame"]) -> Iterator["AudioFrame"]:
    """A header may say anything of the length, so it is counted."""
    duration_s, samples, rates = 0.0, 0, SAMPLE_RATES_HZ
    for frame in frames:
        if frame.sample_rate not in rates:
            raise MediaError(f"The audio's sample rate of {frame.sample_rate} Hz is outside {rates[0]} to {rates[-1]}.")
        duration_s += frame.samples / frame.sample_rate
        samples += frame.samples * frame.layout.nb_channels
        _check_duration(duration_s)
        if samples > MAX_SAMPLES:
            raise MediaError(f"The audio has more than the limit of {MAX_SAMPLES} samples over all its channels.")
        frame.pts = None  # Gaps and jumps in a container's clock mean nothing here.
        yield frame
    if not samples:
        raise MediaError("The audio is empty or damaged: it has no samples.")
