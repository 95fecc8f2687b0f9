"""whisper-tiny through the openai client, against transformers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from transformers import AutoTokenizer, WhisperForConditionalGeneration

from greenroom.gateway.media.intake import MAX_FILE_BYTES
from tests.calls import call, metric
from tests.checkpoints import real_checkpoint
from tests.costs import cheaply
from tests.description import check_post
from tests.servers import serve
from tests.speech.reference import as_compared, logprobs_after, segments_of
from tests.speech.sounds import CONTAINERS, SPANISH, clip, encode, silence, slow_wav

NAME, PATH = "openai/whisper-tiny", "/v1/audio/transcriptions"
START, SPANISH_ID, TRANSCRIBE, NO_SPEECH, NO_TIMESTAMPS = 50258, 50262, 50359, 50362, 50363
MULTIPART = {"Content-Type": "multipart/form-data; boundary=cut"}

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client's, about OpenAI's own models.


@pytest.fixture(scope="module")
def server():
    with serve(real_checkpoint(NAME), "--served-model-name", NAME, "--max-model-len", 448) as server:
        pids = server.pids()
        yield server
        server.wait_until_idle()
        assert server.pids() == pids


@pytest.fixture(scope="module")
def model():
    return WhisperForConditionalGeneration.from_pretrained(real_checkpoint(NAME))


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(real_checkpoint(NAME))


@pytest.fixture(scope="module")
def spanish():
    return encode(clip("spanish"))


def transcribe(server, file, **options):
    return server.client().audio.transcriptions.create(model=NAME, file=file, **options)


def form(*parts):
    head = b'--cut\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    return b"".join(head % (name.encode(), value) for name, value in parts) + b"--cut--\r\n"


def test_tokens_and_logprobs_match_transformers(server, model, tokenizer, spanish):
    reply = transcribe(server, spanish, include=["logprobs"])
    [(_, _, tokens)] = segments_of(model, clip("spanish"), return_timestamps=False)
    assert reply.text == tokenizer.decode(tokens).strip()
    assert [entry.token for entry in reply.logprobs] == [tokenizer.decode(token) for token in tokens]
    logprobs = logprobs_after(model, clip("spanish"), [START, SPANISH_ID, TRANSCRIBE, NO_TIMESTAMPS, *tokens])
    expected = logprobs[3:][range(len(tokens)), tokens].tolist()
    assert [entry.logprob for entry in reply.logprobs] == pytest.approx(expected, abs=1e-3)
    assert reply.usage.seconds == 5


def test_verbose_values_match_transformers_and_the_audio_is_computed_once(server, model, spanish):
    before = metric(server, "greenroom_computed_tokens_total")
    reply = transcribe(server, spanish, response_format="verbose_json", extra_body={"cache_salt": "new"})
    assert 1504 < metric(server, "greenroom_computed_tokens_total") - before < 1550
    assert (reply.text, reply.language, reply.duration) == (SPANISH, "spanish", len(clip("spanish")) / 16_000)
    assert as_compared(model, reply.segments) == segments_of(model, clip("spanish"), language="es")
    [segment] = reply.segments
    logprobs = logprobs_after(model, clip("spanish"), [START, SPANISH_ID, TRANSCRIBE, *segment.tokens])
    assert segment.no_speech_prob == pytest.approx(logprobs[0, NO_SPEECH].exp().item(), abs=1e-4)
    expected = logprobs[2:][range(len(segment.tokens)), segment.tokens].mean().item()
    assert segment.avg_logprob == pytest.approx(expected, abs=1e-4)


def test_long_audio_with_a_prompt_matches_transformers(server, model, tokenizer):
    english, prompt = clip("english"), "The weather report."
    samples = np.concatenate(
        [english, silence(9), english[:38_000], silence(10), english, silence(1), english[38_000:]]
    )
    reply = transcribe(server, encode(samples), prompt=prompt, response_format="verbose_json")
    prompt_ids = tokenizer.get_prompt_ids(prompt, return_tensors="pt")
    assert as_compared(model, reply.segments) == segments_of(model, samples, prompt_ids=prompt_ids)
    assert reply.language == "english" and reply.segments[-1].end > 30
    assert 0 < reply.segments[-1].seek < 3000, "the second window starts at a timestamp of the first"


def test_a_translation_matches_transformers(server, model, spanish):
    reply = server.client().audio.translations.create(model=NAME, file=spanish, response_format="verbose_json")
    assert as_compared(model, reply.segments) == segments_of(model, clip("spanish"), language="es", task="translate")
    assert reply.language == "english" and "family" in reply.text


def test_compressed_audio_is_understood(server):
    file = encode(clip("spanish"), *CONTAINERS["mp3"])  # test_features.py compares the samples of each container.
    assert "a la playa con la familia" in transcribe(server, ("sol; mar; arena.mp3", file), language="es").text


def test_the_formats_agree(server, spanish):
    [segment] = transcribe(server, spanish, response_format="verbose_json").segments
    end = f"00:00:{segment.end:06.3f}"
    assert transcribe(server, spanish, response_format="vtt") == f"WEBVTT\n\n00:00:00.000 --> {end}\n{SPANISH}\n\n"
    srt_times = f"00:00:00.000 --> {end}".replace(".", ",")
    assert transcribe(server, spanish, response_format="srt") == f"1\n{srt_times}\n{SPANISH}\n\n"
    whole = transcribe(server, spanish, include=["logprobs"])
    assert transcribe(server, spanish, response_format="text") == f"{whole.text}\n"
    *deltas, done = transcribe(server, spanish, stream=True, include=["logprobs"])
    assert (done.type, {delta.type for delta in deltas}) == ("transcript.text.done", {"transcript.text.delta"})
    assert "".join(delta.delta for delta in deltas) == done.text == whole.text
    assert [delta.logprobs[0].logprob for delta in deltas] == [entry.logprob for entry in whole.logprobs]


@pytest.mark.parametrize("field", [("response_format", b"verbose_json"), ("include", b"logprobs"), ("stream", b"true")])
def test_a_reply_fits_the_description(server, spanish, field):
    check_post(server, PATH, form(field, ("max_completion_tokens", b"4"), ("file", spanish)), MULTIPART)


def test_languages_narrow_the_detection(server, spanish):
    options = {"response_format": "verbose_json", "extra_body": {"max_completion_tokens": 2}}
    assert transcribe(server, spanish, languages=["de", "es"], **options).language == "spanish"
    assert transcribe(server, spanish, languages=["de", "fi"], **options).language in ("german", "finnish")
    assert transcribe(server, spanish, language="de", **options).language == "german"


def test_a_seed_decides_a_sampled_answer(server, spanish):
    def sampled(**seed):
        return transcribe(server, spanish, temperature=1.5, extra_body={"max_completion_tokens": 8, **seed})

    first = sampled()
    assert sampled(seed=first.seed).text == first.text
    assert sampled(seed=1).text != sampled(seed=2).text


def test_a_stream_resumes(server, spanish):
    body = form(("stream", b"true"), ("temperature", b"0.5"), ("max_completion_tokens", b"8"), ("file", spanish))
    whole = call(server, PATH, body, MULTIPART)
    resumed = MULTIPART | {"Last-Event-ID": [line[4:] for line in whole.text.split("\n") if line.startswith("id: ")][1]}
    assert call(server, PATH, body, resumed).events == whole.events[2:]
    assert call(server, PATH, body.replace(spanish, encode(silence(1))), resumed).status == 409


def test_the_model_shows_only_its_own_tokens(server, spanish):
    def counts():
        return np.array([metric(server, f"greenroom_{name}_tokens_total") for name in ("prompt", "prefix_cache_hit")])

    before = counts()
    for _ in range(2):
        transcribe(server, spanish, language="es", extra_body={"max_completion_tokens": 1})
    assert (counts() - before).tolist() == [2 * len([START, SPANISH_ID, TRANSCRIBE, NO_TIMESTAMPS]), 0]
    assert server.client().models.retrieve(NAME).max_model_len == 448
    with pytest.raises(openai.BadRequestError, match="/v1/audio/transcriptions"):
        server.client().chat.completions.create(model=NAME, messages=[{"role": "user", "content": "Hi"}])


@pytest.fixture
def bystander(server, spanish):
    alone, done = transcribe(server, spanish, include=["logprobs"]).logprobs, threading.Event()

    def stand_by():
        while not done.is_set():
            assert transcribe(server, spanish, include=["logprobs"]).logprobs == alone

    with ThreadPoolExecutor() as threads:
        standing = threads.submit(stand_by)
        yield server
        done.set()
        standing.result()


def test_bad_input_gets_a_400_that_names_the_cause(bystander, spanish, subtests):
    def with_audio(**fields):
        return form(*((name, value.encode()) for name, value in fields.items()), ("file", spanish))

    for body, word in [
        (b"", "multipart"),
        (form(("file", spanish))[:9000], "cut short"),
        (form(("model", NAME.encode())), "no `file`"),
        (form(("audio", spanish)), "must be named `file`"),
        (form(("file", b"")), "empty"),
        (form(("file", b"x"), ("file", b"y")), "only one"),
        (form(("file", b"no audio")), "damaged"),
        (form(("file", b"no audio"), ("stream", b"true"), ("language", b"en")), "damaged"),
        (form(("file", bytes(MAX_FILE_BYTES + 1))), f"{MAX_FILE_BYTES} bytes"),
        (form(("file", slow_wav(2 * 3600 + 2))), "7200 seconds"),
        (form(("prompt", b"\xff"), ("file", spanish)), "UTF-8"),
        (form(*[("x", b"y")] * 257), "256 parts"),
        (with_audio(prompt="x" * 40_000), "`prompt` is over"),
        (with_audio(language="Klingon", stream="true"), "Klingon"),
        (with_audio(language="en", **{"languages[]": "es"}), "not both"),
        (with_audio(temperature="nan"), "temperature"),
        (with_audio(temperature="hot"), "temperature"),
        (with_audio(top_k="9" * 30), "64 bits"),
        (with_audio(response_format="diarized_json"), "response_format"),
        (with_audio(response_format="verbose_json", **{"timestamp_granularities[]": "word"}), "`word`"),
        (with_audio(**{"timestamp_granularities[0]": "segment"}), "verbose_json"),
        (with_audio(response_format="srt", stream="true"), "`stream`"),
        (with_audio(response_format="text", **{"include[]": "logprobs"}), "`include`"),
        (with_audio(**{"chunking_strategy[type]": "server_vad"}), "chunking_strategy"),
        (with_audio(use_beam_search="true"), "use_beam_search"),
        (with_audio(stop="x"), "`stop`"),
    ]:
        with subtests.test(word=word), cheaply(bystander):
            reply = call(bystander, PATH, body, MULTIPART)
            assert reply.status == 400 and word in reply.json["error"]["message"], reply.text
    assert call(bystander, PATH, form(('x"; a private matter', b"y")), MULTIPART).status == 400
    assert "a private matter" not in bystander.log
    assert "multipart/form-data" in call(bystander, PATH, {"file": "a.wav"}).json["error"]["message"]
    assert call(bystander, PATH, with_audio(model="other"), MULTIPART).status == 404
