from pathlib import Path

import pytest
from msgspec.structs import replace

from greenroom.actors.kv_manager.tree import page_identity
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.planning import Hardware, add_up, make_claim, make_plan
from greenroom.messages.config import Options
from greenroom.messages.pooling import Pooler
from tests.toys import toy_plan

MIB = 1 << 20
# One context is 100 pages of 1 MiB.
MODEL = replace(toy_plan().model, context_tokens=1600, weight_bytes=700 * MIB, page_bytes=MIB)


def plan(free_mib=3000, cores=2, **options):
    return make_plan(Options(**options), Path(), MODEL, "tokenizer", Hardware(cores, free_mib * MIB))


@pytest.mark.parametrize(
    ("free_mib", "options", "pages"),
    [
        (3000, {}, 1000),
        (1100, {}, 100),
        (3000, {"max_num_seqs": 3}, 300),
        (3000, {"kv_cache_memory_bytes": 1900 * MIB + 5}, 1900),
        (1010, {"max_model_len": 160}, 10),
    ],
)
def test_the_cache_is_half_of_what_is_spare_but_at_least_a_context_and_no_more_than_is_of_use(free_mib, options, pages):
    assert plan(free_mib, **options).kv_pages == pages


@pytest.mark.parametrize(
    ("free_mib", "options", "advice"),
    [
        (500, {}, "not enough memory.* choose a smaller model"),
        (1099, {}, "not enough memory.* lower --max-model-len to at most 1584$"),
        (3000, {"kv_cache_memory_bytes": 2001 * MIB}, "not enough memory.* lower --kv-cache-memory-bytes"),
        (3000, {"kv_cache_memory_bytes": 32 * MIB}, "holds 512 tokens, but one context of 1600 needs 100.0 MiB"),
        (900, {"prefill_replicas": 1}, "900.0 MiB is available. A replica that prefills takes 1.0 GiB to lend"),
        (2000, {"prefill_replicas": 1}, "976.0 MiB is available: .* A replica that prefills takes 1.0 GiB to lend"),
        (900, {"kv_offloading_size": 2}, "900.0 MiB is available. --kv-offloading-size takes 2.0 GiB"),
        (3000, {"kv_offloading_size": 2}, "952.0 MiB is available: .* --kv-offloading-size takes 2.0 GiB"),
        (3000, {"max_model_len": 1601}, "past the model's context of 1600"),
    ],
)
def test_what_cannot_fit_is_refused_with_advice(free_mib, options, advice):
    with pytest.raises(StartError, match=advice):
        plan(free_mib, **options)


def test_a_model_that_pools_is_charged_for_no_tier_to_lend_from():
    def claim(model):
        return make_claim(Options(prefill_replicas=1), model, Hardware(2, 3000 * MIB))

    assert claim(MODEL).fixed_bytes - claim(replace(MODEL, pooler=Pooler(8))).fixed_bytes == 1024 * MIB


def test_replicas_that_share_experts_can_use_each_other_s_pages():
    options = Options(data_parallel_size=2, enable_expert_parallel=True)
    ranks = [replace(MODEL, weight_bytes=experts * MIB, weights_digest=str(experts)) for experts in (3, 4)]
    models = (add_up(ranks, rank) for rank in options.layout.all_ranks)
    plans = [make_plan(options, Path(), model, "tokenizer", Hardware(2, 3000 * MIB)) for model in models]
    assert page_identity(plans[0]) == page_identity(plans[1]) != page_identity(plan())


def test_a_narrower_dtype_is_advised_only_if_the_checkpoint_chose_float32():
    def refusal(dtype):
        with pytest.raises(StartError) as caught:
            make_plan(Options(), Path(), replace(MODEL, dtype=dtype), "tokenizer", Hardware(2, 500 * MIB))
        return str(caught.value)

    assert "add --dtype bfloat16" in refusal("float32")
    assert "--dtype" not in refusal("bfloat16")


def test_threads_and_steps_follow_the_cores_unless_a_flag_says_otherwise():
    assert [(found.threads, found.step_tokens) for found in map(plan, [3000] * 3, [1, 8, 64])] == [
        (1, 128),
        (8, 512),
        (64, 2048),
    ]
    chosen = plan(cores=64, threads=3, max_num_batched_tokens=10)
    assert (chosen.threads, chosen.step_tokens, chosen.step_sequences) == (3, 10, 10)


def test_the_fingerprint_follows_what_changes_answers_and_nothing_else():
    assert plan().fingerprint == plan(9000, cores=7, max_num_seqs=1, max_num_batched_tokens=5).fingerprint
    assert plan().fingerprint != plan(max_model_len=800).fingerprint


def test_the_fingerprint_names_the_caches_coding():
    coded = make_plan(Options(), Path(), replace(MODEL, kv_coding="int8"), "tokenizer", Hardware(2, 3000 * MIB))
    assert coded.fingerprint != plan().fingerprint
    assert "-kvint8-" in coded.fingerprint
