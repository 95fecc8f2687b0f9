"""Whole models through the Triton backend, with a coded cache and with adapters."""

import pytest
import torch

from greenroom.models.runner import NO_ADAPTER, Chunk
from tests.models.adapters.serving import errors_of, runner_with
from tests.models.adapters.written import Written
from tests.models.arena import Arena
from tests.models.families.cases import SIZES, THOROUGH, Case, first_cases
from tests.models.families.scoring import random_tokens, score
from tests.models.families.tiny.deepseek_v2 import DEEPSEEK
from tests.models.tables import Tables

TOKENS = random_tokens(7)
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 40}
HEADS = Case("heads", "LlamaForCausalLM", SIZES | SMALL | {"head_dim": 32})
LATENT = Case("latent", "DeepseekV2ForCausalLM", DEEPSEEK | SMALL | {"kv_lora_rank": 32, "qk_rope_head_dim": 16})


@pytest.mark.parametrize(("case", "coding"), [(HEADS, "fp8"), (HEADS, "nvfp4"), (LATENT, "int8")])
def test_a_coded_cache_moves_logprobs_as_it_does_on_the_cpu(saved, coding):
    def scores(device):
        with Arena(saved.folder, "float32", pages=1, device=device, kv_coding=coding) as arena:
            arena.fill_kv_with_nan()
            ids, logprobs = score(arena, arena.runner(max_model_len=16, max_step_tokens=16, threads=1), TOKENS)
            return ids[:, :1], logprobs[:, :1]

    (ids, ours), (_, expected) = scores("cuda"), scores("cpu")
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)
    assert (ours - saved.logprobs(TOKENS).gather(1, ids)).abs().max() > 1e-3


@pytest.mark.parametrize("case", [LATENT, *(first_cases() if THOROUGH else [])])
def test_an_adapter_matches_peft(saved, tmp_path):
    written = Written(saved.model, tmp_path, r=5, target_modules="all-linear")
    with Arena(saved.folder, "float32", pages=16, slots=2, device="cuda") as arena:
        assert errors_of(arena, written, TOKENS).max() < 1e-3


def test_beside_an_adapter_a_base_row_keeps_its_bits_with_quantized_weights_and_cache(save, tmp_path):
    saved = save(HEADS)
    written = Written(saved.model, tmp_path, r=3, target_modules=["v_proj", "down_proj"])
    with Arena(saved.folder, "float16", 2, "int4", device="cuda", kv_coding="int8") as arena:

        def run(runner, *slots):
            tables = (Tables(arena.info.cache_groups, [page]).for_chunk(0, 2) for page in range(2))
            pairs = zip(tables, slots, strict=False)
            return runner.run([Chunk(TOKENS[:2], 0, x, None, targets=TOKENS[1:3], adapter=slot) for x, slot in pairs])

        adapted, base = run(runner_with(arena, written.folder), 0, NO_ADAPTER)
        assert run(runner_with(arena), NO_ADAPTER) == [base]
    assert adapted != base
