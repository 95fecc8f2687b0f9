"""Audio for tests.

The clips were spoken by eSpeak NG 1.51 (`espeak-ng -v en-us -s 150`, and `-v es`), and written by `encode` as Opus at
12 kbit/s.
"""

import io
import wave
from functools import cache
from pathlib import Path

import av
import numpy as np

from greenroom.models.processors.audio import read_samples

RATE_HZ = 16_000
SPANISH = "Buenos días, amigos. Hoy vamos a la playa con la familia."
CONTAINERS = {
    "wav": ("wav", "pcm_s16le", 44_100, "stereo"),
    "wav of 8 bits": ("wav", "pcm_u8", 22_050, "mono"),
    "wav of 8 channels": ("wav", "pcm_s24le", 96_000, "7.1"),
    "mp3": ("mp3", "libmp3lame", 32_000, "stereo"),
    "flac": ("flac", "flac", 48_000, "5.1"),
    "ogg vorbis": ("ogg", "vorbis", 44_100, "stereo"),
    "ogg opus": ("ogg", "libopus", 48_000, "mono"),
    "m4a": ("ipod", "aac", 24_000, "mono"),
    "webm": ("webm", "libopus", 48_000, "stereo"),
}


@cache
def clip(language):
    return np.concatenate([*read_samples(Path(__file__).with_name("clips") / f"{language}.opus", RATE_HZ)])


def silence(seconds):
    return np.zeros(int(seconds * RATE_HZ))


def slow_wav(seconds):
    """Silence at 1 kHz, so that hours are a small file."""
    with wave.open(file := io.BytesIO(), "wb") as output:
        output.setparams((1, 1, 1000, 0, "NONE", ""))
        output.writeframes(b"\x80" * (1000 * seconds))
    return file.getvalue()


def warble(seconds, seed=0):
    """Tones that wander, in some noise."""
    rng, count = np.random.default_rng(seed), int(seconds * RATE_HZ)
    pitches_hz = np.repeat(rng.uniform(100, 3000, count // 800 + 1), 800)[:count]
    return 0.3 * np.sin(2 * np.pi * np.cumsum(pitches_hz) / RATE_HZ) + rng.normal(0, 0.01, count)


def encode(samples, container="wav", codec="pcm_f32le", rate_hz=RATE_HZ, layout="mono", bit_rate=96_000):
    """The default holds the samples exactly, as float32. Every channel gets the same."""
    file = io.BytesIO()
    with av.open(file, "w", container, options={"strict": "experimental"}) as output:
        stream = output.add_stream(codec, rate_hz, {"strict": "experimental"}, layout=layout, bit_rate=bit_rate)
        channels = np.repeat(np.float32(samples), av.AudioLayout(layout).nb_channels)[None]
        frame = av.AudioFrame.from_ndarray(channels, "flt", layout)
        frame.sample_rate, frame.pts = RATE_HZ, 0
        output.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()
