"""Quantization, adapters, drafts, media, pooling and speech keep the bits of one device in a layout."""

import threading
from functools import partial
from pathlib import Path

import pytest

from greenroom.kernels.step import Chunk
from greenroom.messages.layout import Layout
from greenroom.messages.sampling import Sampling
from greenroom.models.heads import eagle3_config, multi_token
from greenroom.models.loading import Checkpoint
from greenroom.models.processors.registry import load_processor
from greenroom.models.registry import find_device
from greenroom.models.towers.gallery import Supply
from tests.models.adapters.serving import runner_with
from tests.models.adapters.written import Written
from tests.models.families.cases import THOROUGH, families
from tests.models.families.test_adapters import all_targets
from tests.models.heads.cases import write_head
from tests.models.images.prompts import Prompts
from tests.models.pooling.rig import Rig
from tests.models.quantized.cases import CASES, named
from tests.models.shares.layouts import ONE, PROMPTS, SMALL, fewest_slices, on_arenas, recite, result_of
from tests.models.tables import Tables
from tests.pooling import TEXTS, tiny_pooler
from tests.qwen3_vl import Tiny, image, prepare, reference_inputs
from tests.ranks import on_ranks
from tests.speech.test_model import TOKENS, picks
from tests.speech.tiny import tiny_whisper
from tests.vision import noise, tiny_gemma3, tiny_smolvlm

DEALT = Layout(2, whole_experts=True)
GREEDY = Sampling(temperature=0, top_logprobs=5)
# Transposed words, orders of inputs, several matmuls for one stack, fused tensors, blocks, and views that need values.
CODED = ["awq", "gptq-moe-act-order", "gptq-v2-mixed", "ct-w4a16-asymmetric", "fp8-block-latent", "mxfp4-gpt-oss"]


def first_of(*names):
    return [pytest.param(families()[name].CASES[0], id=name) for name in names]


def assert_same_bits(layout, folder, work, *arguments, **settings):
    expected = result_of(ONE, folder, work, *arguments, **settings)
    assert result_of(layout, folder, work, *arguments, **settings) == expected
    return expected


@pytest.mark.parametrize("case", named(*CASES if THOROUGH else CODED))
def test_a_quantized_checkpoint(saved):
    assert_same_bits(Layout(fewest_slices(saved.folder)), saved.folder, recite)


@pytest.mark.parametrize("case", named("gptq-moe-act-order"))
def test_quantized_experts_that_are_dealt(saved):
    assert_same_bits(DEALT, saved.folder, recite)


@pytest.mark.parametrize("quantization", [None, "lossless", "int8", "int4"])
@pytest.mark.parametrize("case", first_of("mixtral"))
def test_bfloat16_and_quantizing_at_load(saved, quantization):
    assert_same_bits(Layout(2), saved.folder, recite, "bfloat16", quantization=quantization)


@pytest.mark.parametrize("case", named("ct-w4a16"))
def test_a_coded_cache_and_dummy_weights(saved):
    assert_same_bits(Layout(2, 2), saved.folder, recite, kv_coding="fp8", dummy=True)


@pytest.mark.skipif(not THOROUGH, reason="the interpreter takes too long")
@pytest.mark.parametrize("case", first_of("llama", "gpt_oss", "deepseek_v3", "mamba2"))
def test_triton(saved, monkeypatch):
    """The interpreter patches Triton while it runs a kernel, so the ranks take turns."""
    find_device("cuda")
    from triton.runtime.interpreter import GridExecutor

    turn, run = threading.RLock(), GridExecutor.__call__

    def run_alone(*arguments, **settings):
        with turn:
            return run(*arguments, **settings)

    monkeypatch.setattr(GridExecutor, "__call__", run_alone)
    assert_same_bits(Layout(2, 2), saved.folder, recite, device="cuda")


@pytest.mark.parametrize("case", first_of("deepseek_v3", "gpt_oss", "phi3"))
def test_an_adapter_on_every_matrix(case, saved, tmp_path):
    written, sizes = Written(saved.model, tmp_path, r=5, **all_targets(saved.model)), []

    def work(arena):
        runner = runner_with(arena, written.folder, **SMALL)
        sizes.append(runner.adapters.read(written.folder).size_bytes)
        return recite(arena, runner, adapter=0)

    assert assert_same_bits(Layout(2, 2), saved.folder, work) != result_of(ONE, saved.folder, recite)
    whole, *shares = sizes
    assert max(shares) < 0.7 * whole
    if case is not families()["phi3"].CASES[0]:
        assert_same_bits(DEALT, saved.folder, work)


@pytest.mark.parametrize("name", ["eagle", "specforge", "deepseek"])
def test_a_head_on_the_first_slice(save, tmp_path, name):
    headed = write_head(name, save, tmp_path)
    folder = Path(headed.speculation.model or headed.folder)
    as_head = eagle3_config.flattened if headed.speculation.model else multi_token.marked

    def open_draft(target):
        return Checkpoint(folder, "float32", None, target.device, target=target, as_head=as_head)

    def work(arena):
        runner, tokens = arena.runner(**SMALL), PROMPTS[0]
        tables = Tables(arena.info.cache_groups, range(arena.pages)).for_chunk(0, len(tokens))
        picks = runner.run([Chunk(tokens, 0, tables, GREEDY)])
        if not runner.draft:
            return picks, None
        head = runner.draft.blueprint.model
        head.given_states[: len(tokens)] = head.model_states[: len(tokens)]
        return picks, runner.draft.run([Chunk(tokens[1:], 0, [tables[arena.info.whole_group]], GREEDY)])

    [(picks, guesses)] = on_arenas(ONE, headed.folder, work, open_draft=open_draft)
    assert guesses[0].logprobs
    assert on_arenas(Layout(2), headed.folder, work, open_draft=open_draft) == [(picks, guesses), (picks, None)]


@pytest.mark.parametrize("case", first_of("llama"))
def test_a_draft_model_on_the_first_rank(saved):
    def work(arena):
        runner = arena.runner(**SMALL)
        return recite(arena, runner), runner.draft and recite(arena, runner.draft)

    def open_draft(target):
        return Checkpoint(saved.folder, "float32", None, target.device, target=target)

    first, *_, last = results = on_arenas(Layout(2, 2), saved.folder, work, open_draft=open_draft)
    assert [drafts is not None for _, drafts in results] == [True, False, False, False]
    assert first[1] == last[0] == result_of(ONE, saved.folder, recite)


def see(ids, spans, supply, arena):
    runner = arena.runner(threads=1, max_model_len=len(ids), max_step_tokens=len(ids), supply=supply)
    tables = Tables(arena.info.cache_groups, range(arena.pages)).for_chunk(0, len(ids))
    return runner.run([Chunk(ids, 0, tables, GREEDY, spans=spans)])


@pytest.mark.parametrize(("write", "marker"), [(tiny_smolvlm, "<image>"), (tiny_gemma3, "<start_of_image>")])
def test_an_image(write, marker, tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("sighted"))
    prompts = Prompts(folder, tmp_path_factory.mktemp("images"))
    prompt = prompts.make(f"Look: {marker} there", noise())
    assert prompt.spans
    assert_same_bits(Layout(fewest_slices(folder), 2), folder, partial(see, *prompt, prompts.supply()), pages=128)


def test_rows_of_a_tower_that_layers_on_later_stages_add(tmp_path_factory):
    tiny, parts = Tiny(tmp_path_factory.mktemp("qwen3-vl")), [image(24, 16)]
    processor = load_processor(tiny.folder)
    media = prepare(processor, parts, tmp_path_factory.mktemp("media"))
    ids = tiny.processor.tokenizer.encode(processor.expand(reference_inputs(tiny.processor, parts)[0], media))
    supply = Supply({medium.digest: arrays for medium, arrays in media}.__getitem__)
    decoder = Checkpoint(tiny.folder, "float32").blueprint.model
    assert max(baggage.layers for baggage in decoder.baggage) > 1
    work = partial(see, ids, processor.spans(ids, media), supply)
    assert_same_bits(Layout(2, len(decoder.blocks)), tiny.folder, work)


@pytest.mark.parametrize(("architecture", "stages"), [("BertForSequenceClassification", 1), ("LlamaModel", 2)])
def test_pooling(tmp_path, architecture, stages):
    tiny_pooler(tmp_path, architecture)

    def work(peers):
        with Rig(tmp_path, peers=peers) as rig:
            return rig.run(rig.chunks(TEXTS[:3]))

    [expected] = on_ranks(ONE, work)
    assert all(pick.vector for pick in expected)
    assert on_ranks(Layout(fewest_slices(tmp_path), stages), work)[-1] == expected


def test_pooling_with_experts_that_an_idle_replica_shares(tmp_path):
    tiny_pooler(tmp_path, "MixtralModel", num_key_value_heads=1)

    def work(peers):
        with Rig(tmp_path, peers=peers) as rig:
            runner = rig.runner(**SMALL)
            return runner.run([] if peers.rank.replica else rig.chunks(TEXTS[:1]))

    [expected] = on_ranks(ONE, work)
    assert expected[0].vector
    assert on_ranks(Layout(replicas=2, whole_experts=True), work) == [expected, []]


def test_whisper(tmp_path):
    tiny_whisper(tmp_path)
    assert_same_bits(Layout(fewest_slices(tmp_path)), tmp_path, partial(picks, ends=[len(TOKENS) - 2]), pages=128)
