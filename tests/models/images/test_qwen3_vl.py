"""Qwen3-VL with images and video, straight from a runner."""

import json
from functools import cache

import pytest
import torch

from greenroom.messages.sampling import Sampling
from greenroom.models import registry
from greenroom.models.errors import ModelError
from greenroom.models.layers.mrope import Angles
from greenroom.models.processors.registry import load_processor
from greenroom.models.rope import plain_rope
from greenroom.models.runner import Chunk
from greenroom.models.towers.gallery import Supply
from tests.drafting import Speaker, decode, speculate
from tests.models.adapters.serving import check, runner_with
from tests.models.adapters.written import Written
from tests.models.arena import Arena
from tests.models.families.cases import VOCAB_SIZE
from tests.models.families.tiny.qwen3_vl import CASES, VISION
from tests.models.images.prompts import Prompt
from tests.models.tables import Tables
from tests.qwen3_vl import CHATS, Tiny, image, prepare, reference_inputs, video

GREEDY = Sampling(temperature=0, top_logprobs=20)
PROMPTS = CHATS | {"small": [image(24, 16), video(2, (16, 32))]}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("qwen3-vl"))


@pytest.fixture(scope="module")
def store():
    return {}


@pytest.fixture(scope="module")
def prompt(tiny, store, tmp_path_factory):
    @cache
    def prompt(name):
        processor, parts = load_processor(tiny.folder), PROMPTS[name]
        media = prepare(processor, parts, tmp_path_factory.mktemp("media"))
        store.update({medium.digest: arrays for medium, arrays in media})
        ids = tiny.processor.tokenizer.encode(processor.expand(reference_inputs(tiny.processor, parts)[0], media))
        return Prompt(ids, processor.spans(ids, media))

    return prompt


@pytest.fixture(scope="module")
def settings(store):
    return {"threads": 1, "max_model_len": 512, "supply": Supply(store.__getitem__)}


def picks_for(arena, runner, prompts, count, *, step=512, **fields):
    """All the prompts together, `step` tokens of each at a time."""
    arena.fill_kv_with_nan()
    pages = iter(range(arena.pages))
    tables = [Tables(arena.info.cache_groups, pages) for _ in prompts]
    tokens, done, picks = [list(x.ids) for x in prompts], [0] * len(prompts), [[] for _ in prompts]
    while live := [n for n in range(len(prompts)) if len(picks[n]) < count]:
        chunks = []
        for n in live:
            start, done[n] = done[n], min(done[n] + step, len(tokens[n]))
            sampling, table = GREEDY if done[n] == len(tokens[n]) else None, tables[n].for_chunk(start, done[n])
            chunks.append(Chunk(tokens[n][start : done[n]], start, table, sampling, spans=prompts[n].spans, **fields))
        for n, pick in zip(live, runner.run(chunks), strict=True):
            picks[n] += [pick] if pick else []
            tokens[n] += [pick.token] if pick else []
    return picks


def errors_of(picks, expected):
    pairs = zip(picks, expected, strict=True)
    return torch.tensor([abs(logprob - row[token]) for pick, row in pairs for token, logprob in pick.logprobs.top])


@pytest.mark.parametrize("name", CHATS)
def test_greedy_tokens_and_logprobs_match_transformers(tiny, prompt, settings, name):
    tokens, logprobs = tiny.continuation(CHATS[name], 8)
    with Arena(tiny.folder, "float32") as arena:
        (picks,) = picks_for(arena, arena.runner(**settings), [prompt(name)], 8)
    assert [pick.token for pick in picks] == tokens
    assert errors_of(picks, logprobs).max() < 1e-3


@pytest.mark.parametrize(("quantization", "share"), [(None, 0.03), ("int8", 0.1), ("int4", 0.5)])
def test_bfloat16_and_quantized_weights_are_near(tiny, prompt, settings, quantization, share):
    _, logprobs = tiny.continuation(CHATS["mix"], 1)
    with Arena(tiny.folder, "bfloat16", quantization=quantization) as arena:
        (picks,) = picks_for(arena, arena.runner(**settings), [prompt("mix")], 1)
    assert errors_of(picks, logprobs).median() < share * logprobs.std()


@pytest.mark.parametrize(("step", "threads"), [(1, 1), (7, 3), (100, 2)])
def test_no_bit_depends_on_chunks_neighbours_threads_or_kept_encodings(tiny, prompt, settings, store, step, threads):
    prompts = [prompt(name) for name in CHATS]
    with Arena(tiny.folder, "bfloat16") as arena:
        alone = [picks_for(arena, arena.runner(**settings), [x], 5)[0] for x in prompts]
        runner = arena.runner(**settings | {"threads": threads, "supply": Supply(store.__getitem__, cache_tokens=100)})
        assert picks_for(arena, runner, prompts, 5, step=step) == alone
        assert picks_for(arena, runner, prompts[::-1], 5, step=100) == alone[::-1]


def test_drafts_after_media_give_the_bits_of_plain_decoding(tiny, prompt, settings):
    (ids, spans), guesses = prompt("mix"), [(3, 3), (5, 1), (0, 0), (4, 0)]
    with Arena(tiny.folder, "bfloat16") as arena:
        runner, pages = arena.runner(**settings), iter(range(arena.pages))
        tables = (Tables(arena.info.cache_groups, pages) for _ in range(2))
        plain, drafting = (Speaker(ids, x.for_chunk, VOCAB_SIZE, spans=spans) for x in tables)
        expected = decode(runner.run, plain, 16)
        assert speculate(runner.run, [drafting], expected, guesses) == [expected]


def test_an_adapter_on_the_language_model_matches_peft(tiny, prompt, settings, tmp_path):
    written = Written(tiny.model, tmp_path, r=4, target_modules=["q_proj", "v_proj", "down_proj"])
    check(written.folder, tiny.folder)
    tokens, logprobs = tiny.continuation(CHATS["mix"], 3, written.model)
    assert not torch.allclose(logprobs, tiny.continuation(CHATS["mix"], 3)[1], atol=0.1)
    with Arena(tiny.folder, "float32") as arena:
        (picks,) = picks_for(arena, runner_with(arena, written.folder, **settings), [prompt("mix")], 3, adapter=0)
    assert [pick.token for pick in picks] == tokens
    assert errors_of(picks, logprobs).max() < 1e-3


def test_dummy_weights_read_media(tiny, prompt, settings):
    with Arena(tiny.folder, dummy=True) as arena:
        (picks,) = picks_for(arena, arena.runner(**settings), [prompt("mix")], 2)
    assert min(pick.token for pick in picks) >= 0


@pytest.mark.thorough
def test_triton_agrees_with_the_cpu(tiny, prompt, settings):
    def picks_on(device):
        with Arena(tiny.folder, "float32", pages=8, device=device) as arena:
            runner = arena.runner(**settings | {"max_model_len": 128, "max_step_tokens": 128})
            return picks_for(arena, runner, [prompt("small")], 2)[0]

    for ours, expected in zip(picks_on("cuda"), picks_on("cpu"), strict=True):
        assert ours.token == expected.token
        assert dict(ours.logprobs.top[:5]) == pytest.approx(dict(expected.logprobs.top[:5]), abs=1e-4)


def test_far_angles_are_exact_whatever_was_asked_first():
    rope, positions = plain_rope(5e6, 128), torch.tensor([0, 255, 256, 3000, 40_000])
    grown = Angles(rope)
    one_by_one = torch.stack([torch.from_numpy(grown.at(position.numpy())) for position in positions])
    radians = (positions[:, None] * torch.tensor(rope.frequencies)).double()
    assert torch.equal(one_by_one, torch.from_numpy(Angles(rope).at(positions.numpy())))
    assert torch.allclose(one_by_one, torch.cat([radians.cos(), radians.sin()], 1).float(), atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"num_heads": 2}, "heads of a multiple of 4"), ({"deepstack_visual_indexes": [1, 3]}, "below the tower's depth")],
)
def test_a_tower_that_cant_be_built_is_refused(change, reason):
    config = CASES[0].options | {"architectures": [CASES[0].architecture], "vision_config": VISION | change}
    with pytest.raises(ModelError, match=reason):
        registry.build(json.dumps(config).encode(), "float32", None)
