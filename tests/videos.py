"""Videos for tests, whose every frame can be told from the others."""

import io
from fractions import Fraction

import av
import numpy as np

MP4, WEBM, GIF = ("mp4", "libx264", "yuv420p"), ("webm", "libvpx-vp9", "yuv420p"), ("gif", "gif", "rgb8")
_BITS = 8


def frame_pixels(number, width, height):
    """Coloured waves, under a band of black and white that spells the frame's number."""
    y, x, channel = np.indices((height, width, 3))
    pixels = 128 + 100 * np.sin(x / (5 + channel) + y / (9 - 2 * channel) + number / 3)
    return np.where(y < height // 2, 255 * (number >> x * _BITS // width & 1), pixels).astype(np.uint8)


def number_of(image):
    band = np.asarray(image)[image.height // 4, :, 1]
    return sum(int(band[int((bit + 0.5) * image.width / _BITS)] > 127) << bit for bit in range(_BITS))


def video_bytes(frames=12, size=(64, 48), kind=MP4, *, rate=4, ticks=None, rotation=0, mirrored=False, **options):
    """`ticks` are the frames' times, in units of 1 / `rate`. `options` are the muxer's."""
    format, codec, pixel_format = kind
    file = io.BytesIO()
    with av.open(file, "w", format=format, container_options=options) as container:
        stream = container.add_stream(codec, rate=rate, width=size[0], height=size[1], pix_fmt=pixel_format)
        stream.thread_count = 1
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for number, tick in enumerate(ticks or range(frames)):
            frame = av.VideoFrame.from_ndarray(frame_pixels(number, *size))
            frame.pts, frame.time_base = tick, 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def sound_bytes():
    """An MP4 with no picture."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 2048), np.float32), format="fltp", layout="mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()
