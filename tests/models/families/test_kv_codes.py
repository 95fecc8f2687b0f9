"""Each kind of cache, holding codes."""

import json
from dataclasses import replace

import pytest
import structlog
import torch

from greenroom.actors.runtime.cache_sizes import context_pages
from greenroom.kernels.reference.kv_codes import round_keys, round_vectors
from greenroom.messages.cast import Actor
from greenroom.models import registry
from greenroom.models.errors import ModelError
from tests.models.arena import Arena
from tests.models.families.cases import WINDOW
from tests.models.families.cast import CONTEXT_TOKENS, Cast
from tests.models.families.scoring import random_tokens, score
from tests.models.families.test_promises import GROWING, MIXED, alone
from tests.models.families.tiny import deepseek_v2, fallback, gemma4, jamba, llama4

TOKENS = random_tokens(2 * WINDOW + 3)


def resized(family, **sizes):
    return replace(family.CASES[0], options=family.CASES[0].options | sizes)


SHARED_AND_SLIDING = resized(gemma4, head_dim=16, global_head_dim=48)
CHUNKED = resized(llama4, head_dim=32)
LATENT = resized(deepseek_v2, kv_lora_rank=48, qk_rope_head_dim=16)
HYBRID = resized(jamba, head_dim=16)
FALLBACK = resized(fallback, hidden_size=96)

each_cache = pytest.mark.parametrize(
    ("case", "coding"),
    [(SHARED_AND_SLIDING, "nvfp4"), (CHUNKED, "fp8"), (LATENT, "nvfp4"), (HYBRID, "int8"), (FALLBACK, "fp8")],
    ids=["sliding", "chunked", "latent", "hybrid", "fallback"],
)


def logprobs_with_rounding(saved, case, coding):
    from transformers import DynamicCache

    class RoundingCache(DynamicCache):
        def update(self, keys, values, *args, **kwargs):
            dims = keys.shape[-1]
            # Llama 4's RoPE turns neighbouring dimensions, which we keep with the even ones first.
            order = torch.arange(dims).view(-1, 2).T.flatten() if case is CHUNKED else torch.arange(dims)
            keys = (round_vectors if case is LATENT else round_keys)(keys[..., order], coding, dims)
            values = round_vectors(values, coding, values.shape[-1])
            return super().update(keys[..., order.argsort()], values, *args, **kwargs)

    with torch.inference_mode():
        output = saved.model(torch.tensor([TOKENS]), cache=RoundingCache(config=saved.model.config))
    return output.logits[0, :-1].double().log_softmax(-1)


@each_cache
def test_logprobs_match_transformers_with_its_cache_rounded_alike(saved, case, coding):
    """By the median: a number that lies between two codes may go either way, and move the tokens that attend to it."""
    with Arena(saved.folder, "float32", kv_coding=coding) as arena:
        arena.fill_kv_with_nan()
        ids, logprobs = score(arena, arena.runner(threads=1, max_model_len=len(TOKENS)), TOKENS)
    errors = (logprobs - logprobs_with_rounding(saved, case, coding).gather(1, ids)).abs()
    assert errors.median() < 1e-4 < (logprobs - saved.logprobs(TOKENS).gather(1, ids)).abs().median() / 10


@each_cache
def test_the_same_tokens_in_a_batch_when_killed_and_when_preempted(saved, coding):
    with Arena(saved.folder, "bfloat16", slots=40, kv_coding=coding) as arena, structlog.testing.capture_logs():
        runner = arena.runner(threads=1, max_model_len=CONTEXT_TOKENS)
        mixed, growing = ([alone(arena, runner, request) for request in each] for each in (MIXED, GROWING))
        cast = Cast(arena, step_tokens=24, threads=2)
        cast.ask(MIXED)
        for tokens, actor in (3, Actor.EXECUTOR), (30, Actor.SCHEDULER):
            cast.run_until_tokens(tokens)
            cast.kill(cast.player(actor), mid_turn=True)
        assert cast.answers() == mixed
        cast = Cast(arena, step_tokens=7, pages=context_pages(arena.info, CONTEXT_TOKENS) + 1)
        cast.ask(GROWING)
        assert cast.answers() == growing
        assert cast.player(Actor.SCHEDULER).core.state.preemptions


def cache_of(case, coding):
    config_json = json.dumps({"architectures": [case.architecture]} | case.options).encode()
    return registry.build(config_json, "bfloat16", None, kv_coding=coding).cache


def test_pages_shrink_and_recurrent_state_does_not():
    caches = [cache_of(resized(jamba, head_dim=128), coding) for coding in (None, "fp8", "int8", "nvfp4")]
    assert [cache.page_bytes // (16 * 2 * 2) for cache in caches] == [256, 132, 132, 76]
    assert len({cache.slot_bytes for cache in caches}) == 1


@pytest.mark.parametrize(
    ("case", "complaint"),
    [
        (resized(llama4), "heads of a multiple of 16 dimensions, and layer 0's have 18"),
        (resized(deepseek_v2), "latents of a multiple of 16 dimensions, and layer 0's have 42"),
        (resized(deepseek_v2, kv_lora_rank=48), "rotary keys of a multiple of 16 dimensions, and layer 0's have 10"),
    ],
)
def test_sizes_that_codes_cannot_have_are_refused(case, complaint):
    with pytest.raises(ModelError, match=f"--kv-cache-dtype int8 needs {complaint}"):
        cache_of(case, "int8")
