"""Tiny random Whispers, with no server."""

from itertools import count, pairwise

import msgspec
import numpy as np
import pytest
import torch

from greenroom.actors.tokenizer.jobs import Unrunnable
from greenroom.actors.tokenizer.speech import SpeechJobMaker
from greenroom.messages.media import Medium, Span
from greenroom.messages.model import NO_PAGE
from greenroom.messages.plan import Plan
from greenroom.messages.prompts import Canary, Settings
from greenroom.messages.requests import Job, Request
from greenroom.messages.sampling import Sampling
from greenroom.messages.speech import Speech
from greenroom.models.generation import load_generation_defaults
from greenroom.models.loading import Checkpoint
from greenroom.models.processors.processor import Prepared
from greenroom.models.runner import Chunk
from greenroom.models.tokenizer import TextEncoder
from greenroom.models.towers.gallery import Supply
from greenroom.models.vocabulary import load_vocabulary
from tests.models.arena import Arena
from tests.models.tables import Tables
from tests.speech.tiny import CUES, POSITIONS, SOURCE_TOKENS, TEXT_TOKENS, tiny_whisper

TEXT = [CUES["startoftranscript"], *range(30, 49)]
TOKENS = [0] * SOURCE_TOKENS + TEXT
GREEDY = Sampling(temperature=0, top_logprobs=5)
AUDIO = Medium("audio", "digest")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_whisper(folder := tmp_path_factory.mktemp("whisper"))
    return folder


def features(digest, mel_bins=80):
    return np.random.default_rng(int(digest)).normal(size=(2 * POSITIONS, mel_bins)).astype(np.float32)


def picks(arena, ends, digests=("0",), *, mel_bins=80, threads=1):
    """The last pick for each audio. They run together, in chunks that end at these places, each on a seat."""
    arena.fill_kv_with_nan()
    supply = Supply(lambda digest: {"0": features(digest, mel_bins)}, 2 * POSITIONS)
    sizes = {"max_model_len": SOURCE_TOKENS + TEXT_TOKENS, "max_step_tokens": len(digests) * len(TOKENS)}
    runner, pages = arena.runner(**sizes, seats=len(digests), threads=threads, supply=supply), count()
    tables = [Tables(arena.info.cache_groups, pages) for _ in digests]
    for start, end in pairwise([0, *ends, len(TOKENS)]):
        chunk = Chunk(TOKENS[start:end], start, (), GREEDY if end == len(TOKENS) else None, continues=start > 0)
        spans = [[Span(0, SOURCE_TOKENS, digest=digest, patches=POSITIONS)] for digest in digests]
        own = [{"pages": x.for_chunk(start, end), "seat": seat, "spans": spans[seat]} for seat, x in enumerate(tables)]
        found = runner.run([chunk._replace(**fields) for fields in own])
    return found


@pytest.mark.parametrize("sizes", [{}, {"num_mel_bins": 128, "decoder_layers": 1}], ids=["usual", "distilled v3"])
def test_logprobs_match_transformers(tmp_path, sizes):
    model, mel_bins = tiny_whisper(tmp_path, **sizes), sizes.get("num_mel_bins", 80)
    with torch.no_grad():
        logits = model(torch.tensor(features("0", mel_bins).T)[None], decoder_input_ids=torch.tensor([TEXT])).logits
    top = logits[0, -1].log_softmax(0).topk(5)
    with Arena(tmp_path) as arena:
        [pick] = picks(arena, [], mel_bins=mel_bins)
    expected = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    assert dict(pick.logprobs.top) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "quantization": "int8", "kv_coding": "int8"}], ids=str)
def test_chunks_company_and_threads_change_no_bit(folder, options):
    with Arena(folder, **options) as arena:
        alone = [picks(arena, [], [digest])[0] for digest in "012"]
        assert alone[0] != alone[1]
        for ends in ([SOURCE_TOKENS], [7, 49, 51, 70], range(1, len(TOKENS))):
            assert picks(arena, ends, "012", threads=2) == alone


def test_each_page_of_tokens_takes_one_page(folder):
    groups = Checkpoint(folder, "auto").info.cache_groups
    assert [group.kind for group in groups] == ["full", "cross"]
    assert Tables(groups, count()).for_chunk(0, len(TOKENS)) == [[*[NO_PAGE] * 4, 0, 1], [2, 3, 4, 5, NO_PAGE, NO_PAGE]]


def test_triton_agrees_with_the_cpu(tmp_path):
    tiny_whisper(tmp_path, encoder_layers=1, decoder_layers=1)
    with Arena(tmp_path, "float32", pages=16, device="cuda") as triton, Arena(tmp_path) as cpu:
        [ours], [expected] = (picks(arena, [40, len(TOKENS) - 1]) for arena in (triton, cpu))
    assert dict(ours.logprobs.top) == pytest.approx(dict(expected.logprobs.top), abs=1e-4)


def job_of(folder, prompt):
    info = Checkpoint(folder, "auto").info
    plan = Plan("tiny", str(folder), info, info.context_tokens, 64, 64, 4, 1, "")
    maker = SpeechJobMaker(plan, TextEncoder(folder), load_vocabulary(folder), load_generation_defaults(folder))
    return maker.encode(Request("", prompt, Settings()), [Prepared(AUDIO, {"samples": np.array([8000])})]).job


def test_an_english_model_is_told_no_language_and_no_task(tmp_path):
    tiny_whisper(tmp_path, multilingual=False)
    habits = tmp_path / "generation_config.json"
    habits.write_text(habits.read_text(), "utf-8-sig")  # As Notepad saves it.
    assert job_of(tmp_path, Speech(AUDIO, "language")) is None
    job = job_of(tmp_path, Speech(AUDIO))
    assert job.prompt_ids[SOURCE_TOKENS:] == (CUES["startoftranscript"], CUES["notimestamps"])
    assert job.recording.language == "english"
    for speech, reason in [(Speech(AUDIO, "translate"), "translate"), (Speech(AUDIO, languages=("de",)), "only")]:
        with pytest.raises(Unrunnable, match=reason):
            job_of(tmp_path, speech)


def test_a_prompt_stays_text_and_keeps_its_end(folder):
    job = job_of(folder, Speech(AUDIO, languages=("German",), context="x" * 99 + "<|es|><|0.02|>"))
    text = TextEncoder(folder).decode(job.prompt_ids[SOURCE_TOKENS:])
    assert text == "<|startofprev|>xxxxx<|es|><|0.02|><|startoftranscript|><|de|><|transcribe|><|notimestamps|>"
    assert max(job.prompt_ids[SOURCE_TOKENS + 1 : -4]) < CUES["endoftext"]


def test_the_canary_needs_no_audio(folder):
    job = job_of(folder, Canary())
    sent = msgspec.msgpack.encode(job)
    assert msgspec.msgpack.encode(msgspec.msgpack.decode(sent, type=Job)) == sent, "a replay compares these bytes"
    with Arena(folder) as arena:
        arena.fill_kv_with_nan()
        tables = Tables(arena.info.cache_groups, count()).for_chunk(0, len(job.prompt_ids))
        assert arena.runner().run([Chunk(job.prompt_ids, 0, tables, job.sampling, spans=job.spans)])[0].token >= 0
