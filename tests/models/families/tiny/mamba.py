from tests.models.families.cases import VOCAB_SIZE, Case

# How training starts, which of transformers' scans runs, and how precise its residual is.
NO_EFFECT = {
    "rescale_prenorm_residual",
    "residual_in_fp32",
    "time_step_floor",
    "time_step_init_scheme",
    "time_step_max",
    "time_step_min",
    "time_step_scale",
    "use_associative_scan",
    "use_mambapy",
}

SIZES = {"vocab_size": VOCAB_SIZE, "hidden_size": 78, "num_hidden_layers": 2}

CASES = [
    Case(
        "130m",
        "MambaForCausalLM",
        SIZES | {"d_model": 78, "intermediate_size": 156, "ssm_cfg": {}, "rms_norm": True, "state_size": 7},
    ),
    Case(
        "with-other-biases",
        "MambaForCausalLM",
        SIZES
        | {"expand": 3, "conv_kernel": 3, "time_step_rank": 9, "use_bias": True, "use_conv_bias": False}
        | {"tie_word_embeddings": False, "layer_norm_epsilon": 0.01},
    ),
]
