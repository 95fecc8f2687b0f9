import math

from tests.models.families.cases import Case
from tests.models.families.tiny.mamba import NO_EFFECT as MAMBA_NO_EFFECT
from tests.models.families.tiny.mamba import SIZES

NO_EFFECT = MAMBA_NO_EFFECT | {"chunk_size", "time_step_rank"}

HEADS = SIZES | {"num_heads": 6, "head_dim": 26, "state_size": 11, "chunk_size": 32}

CASES = [
    Case(
        "codestral",
        "Mamba2ForCausalLM",
        HEADS | {"n_groups": 2, "norm_before_gate": True, "rms_norm": True, "time_step_limit": [0.0, math.inf]},
    ),
    Case(
        "with-clamped-steps",
        "Mamba2ForCausalLM",
        HEADS
        | {"n_groups": 1, "time_step_limit": [0.01, 0.05], "use_bias": True, "use_conv_bias": False}
        | {"tie_word_embeddings": True},
    ),
]
