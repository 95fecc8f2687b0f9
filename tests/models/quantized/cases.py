"""The quantized checkpoints that the tests run: a tiny random model, and who quantizes it how."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest

from tests.models.families.cases import SIZES, WINDOW, Case, families
from tests.models.quantized.fixture_files import restore
from tests.models.quantized.writers import compressed_tensors, gpt_oss_mxfp4, transformers_fp8

# The libraries want whole groups and words, so these sizes are rounder than those of the other tiny models.
ROUND = SIZES | {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "head_dim": 16}
ONE_LAYER = ROUND | {"num_hidden_layers": 1}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "norm_topk_prob": True}


def _like(family, **options):
    case = families()[family].CASES[0]
    return Case(family, case.architecture, case.options | options)


DENSE = Case("dense", "Qwen2ForCausalLM", ONE_LAYER)
MOE = Case("moe", "Qwen3MoeForCausalLM", ONE_LAYER | EXPERTS)
WIDE = Case("wide", "LlamaForCausalLM", ROUND | {"hidden_size": 256, "intermediate_size": 384, "head_dim": 32})
MIXTRAL = Case("mixtral", "MixtralForCausalLM", ROUND | {"num_local_experts": 5})
GPT_OSS = _like("gpt_oss", **ROUND, sliding_window=WINDOW)
DEEPSEEK = _like(
    "deepseek_v3",
    hidden_size=64,
    intermediate_size=96,
    moe_intermediate_size=32,
    q_lora_rank=32,
    kv_lora_rank=64,
    num_attention_heads=4,
    num_key_value_heads=4,
    qk_nope_head_dim=16,
    v_head_dim=32,
    qk_rope_head_dim=8,
)
PHI3 = Case("phi3", "Phi3ForCausalLM", ROUND)
QWEN3_NEXT = _like(
    "qwen3_next",
    hidden_size=64,
    head_dim=32,
    moe_intermediate_size=32,
    shared_expert_intermediate_size=64,
    linear_key_head_dim=16,
    linear_value_head_dim=16,
    num_hidden_layers=2,
)


@dataclass(frozen=True, eq=False)
class Quantized:
    model: Case
    writer: Callable
    kept: bool = False  # It is a fixture, so its writer returns products in place of weights.


def _compressed(model, *schemes, **options):
    return Quantized(model, lambda folder: compressed_tensors(folder, *schemes, **options))


def _grouped(preset, size=32, targets=("Linear",), **changes):
    return preset, targets, {"group_size": size, **changes}


# scripts/make-quantized-fixtures has written these to fixtures/.
_KEPT = {
    "gptq-4": DENSE,
    "gptq-4-asymmetric-act-order": DENSE,
    "gptq-8-asymmetric-channel": DENSE,
    "gptq-v2-mixed": DENSE,
    "gptq-moe-act-order": MOE,
    "awq": DENSE,
    "awq-moe": MOE,
    "auto-round": DENSE,
    "auto-round-asymmetric": DENSE,
    "modelopt-fp8": DENSE,
    "modelopt-nvfp4": DENSE,
    "modelopt-nvfp4-moe": MOE,
    "llmcompressor-moe": MOE,
    "ct-w4a16-act-order": DENSE,
}
CASES = {name: Quantized(model, partial(restore, name), kept=True) for name, model in _KEPT.items()} | {
    "ct-w8a8": _compressed(DENSE, "W8A8"),
    "ct-w8a16": _compressed(DENSE, _grouped("W8A16", strategy="group", symmetric=False)),
    "ct-w4a16": _compressed(WIDE, "W4A16"),
    "ct-w4a16-channel": _compressed(_like("llama"), _grouped("W4A16", None, strategy="channel", symmetric=False)),
    "ct-w4a16-asymmetric": _compressed(PHI3, _grouped("W4A16_ASYM")),
    "ct-w4a16-moe": _compressed(MIXTRAL, _grouped("W4A16_ASYM")),
    "ct-w4a16-latent": _compressed(DEEPSEEK, _grouped("W4A16")),
    "ct-fp8-tensor": _compressed(DENSE, "FP8"),
    "ct-fp8-tensor-moe": _compressed(MOE, "FP8"),
    "ct-fp8-block": _compressed(WIDE, "FP8_BLOCK"),
    "ct-nvfp4": _compressed(DENSE, "NVFP4"),
    "ct-nvfp4-recurrent": _compressed(QWEN3_NEXT, "NVFP4A16"),
    "ct-mxfp4": _compressed(DENSE, "MXFP4"),
    "ct-mxfp4-moe": _compressed(MOE, "MXFP4A16"),
    "ct-mxfp8": _compressed(DENSE, "MXFP8"),
    "ct-mixed": _compressed(
        MOE,
        _grouped("W4A16", targets=["re:.*(q_proj|gate_proj|up_proj)"]),
        ("FP8_DYNAMIC", ["re:.*(v_proj|down_proj)"]),
        ignore=["re:.*k_proj"],
    ),
    "fp8-block": Quantized(WIDE, partial(transformers_fp8, block=(128, 128), skipped=["1.mlp.up_proj"])),
    "fp8-block-latent": Quantized(DEEPSEEK, partial(transformers_fp8, block=(32, 32))),
    "fp8-block-ragged": Quantized(_like("qwen3_moe"), partial(transformers_fp8, block=(32, 32))),
    "fp8-block-ue8m0-moe": Quantized(MOE, partial(transformers_fp8, block=(32, 32), scale_fmt="ue8m0")),
    "fp8-tensor": Quantized(DENSE, partial(transformers_fp8, block=None)),
    "mxfp4-gpt-oss": Quantized(GPT_OSS, gpt_oss_mxfp4),
}


def named(*names):
    return [pytest.param(CASES[name], id=name) for name in names]


def every_family():
    """In FP8 with a scale for each output, which fits any size. The library takes no Conv1D, so not GPT-2."""
    cases = {name: x.CASES[0] for name, x in families().items() if name not in ("gpt2", "fallback")}
    return [pytest.param(_compressed(case, "FP8_DYNAMIC"), id=f"ct-fp8-{name}") for name, case in cases.items()]
