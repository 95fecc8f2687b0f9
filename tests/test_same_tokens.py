"""The first promise, through HTTP: an answer and its logprobs are the same to the bit, whatever else is going on."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest

from greenroom.gateway.cli.launch import NO_SPECULATION
from tests.calls import call, metric
from tests.servers import serve

CONTEXT = ("--max-model-len", 512)
SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 6}, "minItems": 3}
TOOL = {
    "type": "function",
    "function": {
        "name": "note",
        "parameters": {"type": "object", "properties": {"items": SCHEMA}, "required": ["items"]},
    },
}
FEATURES = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 30, "top_p": 0.9, "min_p": 0.02},
    {"temperature": 0, "frequency_penalty": 1.5, "presence_penalty": 0.5, "repetition_penalty": 1.2},
    {"temperature": 1, "logit_bias": {"70": 4}, "bad_words": ["the"], "min_tokens": 5, "stop": ["ee"]},
    {"temperature": 1, "allowed_token_ids": [*range(50, 90)], "n": 2},
    {"temperature": 0, "prompt_logprobs": 2},
    {"temperature": 1, "structured_outputs": {"json": SCHEMA}},
    {"temperature": 1, "tools": [TOOL], "tool_choice": "required", "truncate_prompt_tokens": 100},
]
ADAPTERS = [{"model": name} for name in ("", "red", "", "green", "blue")]  # Each meets several features.


def workload(count, words, max_tokens):
    """Requests of unlike lengths, some with a prefix in common, that take the features in turn."""
    rng = random.Random(0)
    text = " ".join(rng.choices(["the", "Price", "of", "café", "東京", "is", "42"], k=words))
    return [
        {
            "messages": [{"role": "user", "content": text[rng.choice((0, 0, number)) : rng.randrange(40, len(text))]}],
            "max_tokens": rng.randint(max_tokens // 2, max_tokens),
            "seed": number,
            "logprobs": True,
            "top_logprobs": 3,
            "return_token_ids": True,
            **FEATURES[number % len(FEATURES)],
        }
        for number in range(count)
    ]


def answer(server, body, salt):
    reply = call(server, "/v1/chat/completions", {**body, "cache_salt": salt})
    assert reply.status == 200, reply.text
    whole = reply.json
    for choice in whole["choices"]:
        for tool_call in choice["message"].get("tool_calls", ()):
            del tool_call["id"]
    return whole["choices"], whole["usage"]["total_tokens"], whole["system_fingerprint"]


def alone_and_cold(server, bodies):
    return [answer(server, body, f"alone {number}") for number, body in enumerate(bodies)]


def together(server, bodies):
    with ThreadPoolExecutor(len(bodies)) as threads:
        return list(threads.map(lambda body: answer(server, body, ""), bodies))


@pytest.fixture(scope="module")
def bodies():
    return [body | adapter for body, adapter in zip(workload(32, words=25, max_tokens=360), cycle(ADAPTERS))]


@pytest.fixture(scope="module")
def expected(tiny_model, tiny_adapters, bodies):
    with serve(tiny_model, *CONTEXT, *tiny_adapters, "--threads", 2, NO_SPECULATION) as server:
        return alone_and_cold(server, bodies)


@pytest.mark.thorough(but=["flags1", "flags2"])
@pytest.mark.parametrize(
    "flags",
    [
        ("--threads", 2),
        ("--threads", 1, "--max-num-batched-tokens", 7),
        ("--threads", 3, "--max-num-batched-tokens", 4096, "--max-num-seqs", 5, "--max-loras", 1),
    ],
)
def test_among_31_others_cold_and_cached(tiny_model, tiny_adapters, bodies, expected, flags):
    with serve(tiny_model, *CONTEXT, *tiny_adapters, *flags) as server:
        assert together(server, bodies) == expected
        cold_hits = metric(server, "greenroom_prefix_cache_hit_tokens_total")
        assert together(server, bodies[::-1]) == expected[::-1]
        assert metric(server, "greenroom_prefix_cache_hit_tokens_total") > 2 * cold_hits


def test_with_a_draft_model(tiny_model, tiny_adapters, bodies, expected):
    config = json.dumps({"model": str(tiny_model), "num_speculative_tokens": 4})
    with serve(tiny_model, *CONTEXT, *tiny_adapters, "--threads", 1, "--speculative-config", config) as server:
        assert together(server, bodies) == expected
        assert metric(server, "greenroom_accepted_tokens_total") > 0


def test_when_pages_return_from_the_lower_tiers(tiny_model, tiny_adapters, bodies, expected, tmp_path):
    tiers = "--kv-cache-memory-bytes", "600K", "--kv-offloading-size", 0.001, "--kv-disk-folder", tmp_path
    with serve(tiny_model, *CONTEXT, *tiny_adapters, "--threads", 1, *tiers) as server:
        assert together(server, bodies) == together(server, bodies) == expected
        assert metric(server, "greenroom_kv_tier_read_bytes_total") > 0


def test_when_preempted(tiny_model):
    """Admission expects answers of 256 tokens. These take 480, so that two which were let in together don't fit."""
    long = {"messages": [{"role": "user", "content": "Hi"}], "min_tokens": 480, "logprobs": True, "prompt_logprobs": 1}
    bodies = [{**long, "seed": seed, **features} for seed, features in enumerate(FEATURES[:4])]
    with serve(tiny_model, *CONTEXT, "--kv-cache-memory-bytes", "200K") as server:
        crowded = together(server, bodies)  # First, before it has learnt how long they are.
        assert (preemptions := metric(server, "greenroom_preemptions_total")) > 0
        assert crowded == alone_and_cold(server, bodies)
        assert metric(server, "greenroom_preemptions_total") == preemptions


@pytest.mark.thorough
def test_drafts_are_accepted_on_real_weights_and_change_nothing(real_server, real_model):
    text = "The ferry leaves the north pier at nine, calls at both islands, and is back before the market closes."
    ask = {"messages": [{"role": "user", "content": f"Repeat this word for word: {text}"}], "max_tokens": 24}
    keyed = {"type": "object", "properties": {"time_of_departure": {"type": "integer"}}}
    features = [
        {"temperature": 0},
        {"temperature": 0.3, "frequency_penalty": 0.1, "stop": ["islands"]},
        {"temperature": 0, "structured_outputs": {"json": keyed | {"required": ["time_of_departure"]}}},
    ]
    with serve(real_model, NO_SPECULATION) as plain:
        for body in (ask | {"seed": 0, "logprobs": True, "top_logprobs": 2} | own for own in features):
            before = metric(real_server, "greenroom_accepted_tokens_total")
            assert answer(real_server, body, "") == answer(plain, body, "")
            assert metric(real_server, "greenroom_accepted_tokens_total") > before
        assert metric(plain, "greenroom_drafted_tokens_total") == 0


def test_on_real_weights(real_server, real_model):
    bodies = workload(32, words=16, max_tokens=12)
    some = alone_and_cold(real_server, bodies[: len(FEATURES)])
    assert together(real_server, bodies)[: len(some)] == some
    with serve(real_model, "--threads", 1, "--max-num-batched-tokens", 19) as server:
        assert together(server, bodies[: len(some)]) == some
