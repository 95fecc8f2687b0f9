"""Which frames come out of a video file, and which files are refused."""

import io
import sys
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest

from greenroom.models.processors import videos
from greenroom.models.processors.processor import MediaError
from greenroom.models.processors.videos import read_frames, read_timeline
from tests.videos import GIF, MP4, WEBM, number_of, sound_bytes, video_bytes
from tests.vision import square

FILES = {
    "mp4": {},
    "fragmented mp4": {"movflags": "frag_keyframe+empty_moov"},
    "mov": {"kind": ("mov", "mjpeg", "yuvj420p")},
    "ten bits": {"kind": ("matroska", "libx264", "yuv420p10le")},
    "webm": {"kind": WEBM},
    "webm with no duration": {"kind": ("webm", "libvpx", "yuv420p"), "live": "1"},
    "avi": {"kind": ("avi", "mpeg4", "yuv420p")},
    "transport stream": {"kind": ("mpegts", *MP4[1:])},
    "gif": {"kind": GIF},
}


@pytest.fixture
def stored(tmp_path):
    def stored(data):
        (tmp_path / "video").write_bytes(data)
        return tmp_path / "video"

    return stored


def read_all(path):
    return list(read_frames(path, range(read_timeline(path).frames)))


@pytest.mark.parametrize("options", FILES.values(), ids=FILES)
def test_ordinary_files_give_the_frames_that_are_asked_for(stored, options):
    path = stored(video_bytes(14, rate=10, **options))
    assert read_timeline(path) == (14, 10)
    frames = list(read_frames(path, [0, 5, 5, 13]))
    assert [number_of(frame) for frame in frames] == [0, 5, 5, 13]
    assert {(frame.mode, frame.size) for frame in frames} == {("RGB", (64, 48))}


def test_a_rate_is_exact_though_the_times_are_rounded(stored):
    assert read_timeline(stored(video_bytes(9, kind=WEBM, rate=Fraction(30_000, 1001)))) == (9, 30_000 / 1001)


@pytest.mark.parametrize("kind", [MP4, WEBM, GIF], ids=lambda kind: kind[0])
def test_a_rate_that_varies_is_averaged(stored, kind):
    path = stored(video_bytes(kind=kind, rate=10, ticks=[0, 1, 2, 3, 20, 21, 22, 37, 38, 39]))
    assert read_timeline(path) == (10, 2.5)
    assert [number_of(frame) for frame in read_all(path)] == list(range(10))


def test_frames_that_an_edit_has_trimmed_off_are_not_counted(stored):
    path = stored(video_bytes(ticks=range(-3, 7)))
    assert [number_of(frame) for frame in read_all(path)] == list(range(3, 10))


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_frames_are_turned_and_mirrored_as_a_player_does_it(stored, rotation, mirrored):
    shown = read_all(stored(video_bytes(2, rotation=rotation, mirrored=mirrored)))
    turned = np.rot90(read_all(stored(video_bytes(2))), rotation // 90, axes=(1, 2))
    assert np.array_equal(shown, np.flip(turned, 2) if mirrored else turned)


def test_the_last_frame_stands_for_any_that_never_come(stored):
    assert [number_of(frame) for frame in read_frames(stored(video_bytes(3)), [1, 3, 4])] == [1, 2, 2]


def test_decoding_starts_no_thread_and_says_nothing(stored, capfd):
    path = stored(video_bytes(3, (640, 360)))
    threads = psutil.Process().num_threads()
    capfd.readouterr()
    assert max(psutil.Process().num_threads() for _ in read_frames(path, range(3))) <= threads
    with pytest.raises(MediaError):
        read_all(stored(path.read_bytes()[:2000]))
    assert capfd.readouterr() == ("", "")


def cut_short():
    data = video_bytes(movflags="frag_keyframe+empty_moov")
    return data[: len(data) // 2]


def gif_of_side(pixels):
    """Only its header is so large."""
    data = video_bytes(2, kind=GIF)
    return data[:6] + 2 * pixels.to_bytes(2, "little") + data[10:]


def song_with_a_cover():
    with av.open(file := io.BytesIO(), "w", format="mp3") as container:
        sound, cover = container.add_stream("libmp3lame", rate=8000, layout="mono"), container.add_stream("png")
        cover.width, cover.height, cover.pix_fmt = 16, 16, "rgb24"
        container.mux(cover.encode(av.VideoFrame.from_image(square("red", 16))))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), format="fltp", layout="mono")
        silence.sample_rate = 8000
        container.mux([*sound.encode(silence), *sound.encode()])
    return file.getvalue()


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (bytes, "The video file is empty"),
        (lambda: b"Not a film." * 50, "damaged, or is not in a format such as MP4"),
        (lambda: video_bytes()[:900], "damaged"),
        (cut_short, "damaged or cut short"),
        (sound_bytes, "has no video in it"),
        (song_with_a_cover, "has no video in it"),
        (lambda: video_bytes(kind=WEBM, rate=1, ticks=[0, 9000]), "longer than the limit of 7,200 seconds"),
        (lambda: gif_of_side(3100), "3100x3100, past the limit"),
        (lambda: gif_of_side(30_000), "past the limit of 9,437,184 pixels"),
    ],
)
def test_a_bad_file_is_refused_before_it_is_decoded(stored, make, reason):
    with pytest.raises(MediaError, match=reason):
        read_timeline(stored(make()))


def test_frames_of_nonsense_are_refused(stored):
    data = video_bytes()
    start, end = data.index(b"mdat") + 4, data.index(b"moov") - 4
    with pytest.raises(MediaError, match="can't be decoded"):
        read_all(stored(data[:start] + b"\xff" * (end - start) + data[end:]))


@pytest.mark.parametrize(("limit", "most", "reason"), [("MAX_FRAMES", 11, "11 frames"), ("MAX_PIXELS", 9000, "in all")])
def test_the_work_is_bounded_both_as_stated_and_as_found(stored, monkeypatch, limit, most, reason):
    monkeypatch.setattr(videos, limit, most)
    path = stored(video_bytes(12))
    for read in lambda: read_timeline(path), lambda: list(read_frames(path, [11])):
        with pytest.raises(MediaError, match=reason):
            read()


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile other.ts\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nother.ts\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_is_not_followed(tmp_path, playlist):
    (tmp_path / "other.ts").write_bytes(video_bytes(**FILES["transport stream"]))
    (path := tmp_path / "list.m3u8").write_text(playlist)
    with av.open(path) as unguarded:
        assert next(unguarded.decode(video=0)).width == 64
    with pytest.raises(MediaError, match="not in a format such as"):
        read_timeline(path)


@pytest.mark.parametrize("library", ["av", "PIL"])
def test_a_missing_library_names_the_extra(stored, monkeypatch, library):
    path = stored(video_bytes(2))
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(MediaError, match=r"pip install '\.\[video\]'"):
        read_all(path)
