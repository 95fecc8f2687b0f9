"""From a file to log-mel frames."""

import json
import sys

import numpy as np
import pytest
from transformers import WhisperFeatureExtractor

from greenroom.models.processors import audio
from greenroom.models.processors.processor import MediaError
from greenroom.models.processors.whisper import WhisperProcessor, count_samples, read_window
from tests.speech.sounds import CONTAINERS, RATE_HZ, clip, encode, silence, warble

WINDOW_FRAMES = 100


@pytest.fixture
def prepare(tmp_path):
    def prepare(data, mel_bins=80):
        config = {"num_mel_bins": mel_bins, "max_source_positions": WINDOW_FRAMES // 2}
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "audio").write_bytes(data)
        return WhisperProcessor(tmp_path).prepare("audio", tmp_path / "audio")

    return prepare


@pytest.fixture
def samples_of(tmp_path):
    def samples_of(data):
        (tmp_path / "audio").write_bytes(data)
        return np.concatenate([*audio.read_samples(tmp_path / "audio", RATE_HZ)])

    return samples_of


@pytest.mark.parametrize("mel_bins", [80, 128])
@pytest.mark.parametrize("length", [1, 7000, 16_000, 16_001, 16_170, 16_200, 32_159, 32_160, 150_000])
def test_every_window_matches_transformers(prepare, mel_bins, length):
    samples = np.float32(warble(10)[:length] * np.linspace(1, 0.001, length))
    extractor = WhisperFeatureExtractor(mel_bins, chunk_length=1)
    whole = {"truncation": False, "padding": "longest"} if length > RATE_HZ else {}
    expected = extractor(samples, sampling_rate=RATE_HZ, **whole).input_features[0].T
    arrays = prepare(encode(samples), mel_bins)
    assert count_samples(arrays) == length
    for first in range(0, len(expected), 50):
        padded = np.pad(expected[first:], ((0, WINDOW_FRAMES), (0, 0)))[:WINDOW_FRAMES]
        np.testing.assert_allclose(read_window(arrays, first, WINDOW_FRAMES), padded, atol=1e-4)


@pytest.mark.parametrize("form", CONTAINERS.values(), ids=CONTAINERS)
def test_each_container_gives_the_sound_at_its_level(samples_of, form):
    original = clip("spanish")[: 2 * RATE_HZ]
    decoded = samples_of(encode(original, *form))
    assert len(original) - 200 <= len(decoded) <= len(original) + 2500  # Some codecs pad.
    delay = np.correlate(np.pad(decoded, (0, 4000))[:12_000], original[:8000]).argmax()
    assert np.std(decoded[delay:][:30_000] - original[:30_000]) < 0.2 * np.std(original)


def test_files_may_be_joined_end_to_end_with_their_tags_and_another_rate(samples_of):
    forms = ((44_100, "stereo"), (32_000, "mono"))
    joined = b"".join(encode(warble(1), "mp3", "libmp3lame", *form) for form in forms)
    assert 1.9 < len(samples_of(joined)) / RATE_HZ < 2.2


def test_a_file_that_is_damaged_throughout_is_refused(samples_of):
    data = bytearray(encode(warble(3), "ipod", "aac"))
    data[4000:20_000] = np.random.default_rng(0).bytes(16_000)
    with pytest.raises(MediaError, match="can't be decoded"):
        samples_of(data)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"not audio" * 99, "damaged"),
        (encode(warble(0.1), codec="pcm_s16le").partition(b"data")[0] + b"data\0\0\0\0", "no samples"),
        (encode([0, np.nan, 0]), "not finite"),
        (encode(warble(1), rate_hz=500), "500 Hz"),
    ],
    ids=["garbage", "only a header", "NaN", "slow"],
)
def test_broken_audio_is_refused(prepare, data, reason):
    with pytest.raises(MediaError, match=reason):
        prepare(data)


@pytest.mark.parametrize(("limit", "value"), [("MAX_DURATION_S", 2), ("MAX_SAMPLES", 70_000)])
def test_the_length_is_counted_as_it_is_decoded(prepare, monkeypatch, limit, value):
    monkeypatch.setattr(audio, limit, value)
    prepare(encode(silence(2), "flac", "flac", layout="stereo"))
    long = encode(silence(4), "flac", "flac", layout="stereo")
    for data in long, said_to_have(1000, long):
        with pytest.raises(MediaError, match=f"limit of {value} "):
            prepare(data)


def test_a_header_that_overstates_the_length_is_no_cause_for_refusal(prepare):
    prepare(said_to_have(2**32 - 1, encode(silence(2), "flac", "flac")))


def said_to_have(samples, flac):
    return flac[:22] + samples.to_bytes(4) + flac[26:]  # The low bits of STREAMINFO's count.


def test_a_missing_extra_is_named(prepare, monkeypatch):
    data = encode(warble(0.1))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(MediaError, match=r"pip install '\.\[audio\]'"):
        prepare(data)
