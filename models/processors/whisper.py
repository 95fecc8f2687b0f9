"""Whisper's log-mel features. They are stored in blocks, so that reading a window doesn't read hours."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from greenroom.messages.media import MediaKind
from greenroom.messages.speech import FRAMES_PER_TIMESTAMP
from greenroom.models.config import Count, SmallCount, parse_config, read_config
from greenroom.models.processors.audio import Samples, read_samples
from greenroom.models.processors.processor import Arrays

RATE_HZ = 16_000
FRAME_SAMPLES = 160

_FOURIER_SAMPLES = 400
_EDGE_SAMPLES = _FOURIER_SAMPLES // 2  # A frame is centered on its first sample.
_LEAST_POWER = 1e-10
_RANGE_BELS = 8


class _Sizes(msgspec.Struct):
    num_mel_bins: SmallCount = 80
    max_source_positions: Count = 1500


class WhisperProcessor:
    def __init__(self, folder: Path) -> None:
        sizes = parse_config(read_config(folder), _Sizes)
        self._window_samples = sizes.max_source_positions * FRAMES_PER_TIMESTAMP * FRAME_SAMPLES
        self._taper = np.hanning(_FOURIER_SAMPLES + 1)[:-1]
        self._filters = _mel_filters(sizes.num_mel_bins)

    def prepare(self, kind: MediaKind, path: Path) -> Arrays:
        lengths: list[int] = []

        def counted() -> Iterator[Samples]:
            for piece in read_samples(path, RATE_HZ):
                lengths.append(len(piece))
                yield piece

        blocks = [self._bels(stretch) for stretch in self._stretches(counted())]
        floor = max(block.max() for block in blocks) - _RANGE_BELS
        for block in blocks:
            block[:] = (np.maximum(block, floor) + 4) / 4
        return {"samples": np.array([sum(lengths)]), **{str(index): block for index, block in enumerate(blocks)}}

    def _stretches(self, pieces: Iterable[Samples]) -> Iterator[Samples]:
        """The samples that each block reads. Short audio is filled up with silence, and both ends are mirrored."""
        window, stretch = self._window_samples, self._window_samples + _FOURIER_SAMPLES
        rest, lead = np.empty(0), _EDGE_SAMPLES
        for piece in pieces:
            rest = np.concatenate([rest, piece])
            while lead + len(rest) >= stretch:
                rest, lead = np.pad(rest, (lead, 0), "reflect"), 0
                yield rest[:stretch]
                rest = rest[window:]
        rest = np.pad(rest, (0, max(0, window - len(rest)) if lead else 0))
        rest = np.pad(rest, (lead, _EDGE_SAMPLES), "reflect")
        for first in range(0, len(rest) - _FOURIER_SAMPLES - FRAME_SAMPLES + 1, window):
            yield rest[first : first + stretch]

    def _bels(self, stretch: Samples) -> NDArray[np.float32]:
        """[frame, mel bin]. There is no matmul, whose bits would depend on BLAS's threads."""
        frames = sliding_window_view(stretch, _FOURIER_SAMPLES)[::FRAME_SAMPLES][:-1]
        spectra = np.fft.rfft(frames * self._taper)
        power = np.ascontiguousarray((spectra.real**2 + spectra.imag**2).T)
        mels = [(power[weights > 0] * weights[weights > 0, None]).sum(axis=0) for weights in self._filters]
        bels: NDArray[np.float64] = np.log10(np.maximum(np.stack(mels, axis=1), _LEAST_POWER))
        return bels.astype(np.float32)


def count_samples(arrays: Arrays) -> int:
    return int(arrays["samples"][0])


def read_window(arrays: Arrays, first_frame: int, frames: int) -> NDArray[Any]:
    """[frame, mel bin], with zeros past the end."""
    index, offset = divmod(first_frame, frames)
    names = [name for name in map(str, range(index, index + 1 + bool(offset))) if name in arrays]
    window = np.concatenate([arrays[name] for name in names])[offset : offset + frames]
    return np.pad(window, ((0, frames - len(window)), (0, 0)))


def _mel_filters(count: int) -> NDArray[np.float64]:
    """[mel bin, frequency]: triangles of equal area on Slaney's scale, which is linear up to 1 kHz, or 15 mels."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE_HZ / 2 / 1000) / log_step, count + 2)
    corners_hz = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * log_step))
    frequencies_hz = np.fft.rfftfreq(_FOURIER_SAMPLES, 1 / RATE_HZ)
    triangles = sliding_window_view(corners_hz, 3)
    return np.array([np.interp(frequencies_hz, hz, [0, 2 / (hz[2] - hz[0]), 0]) for hz in triangles])
