from tests.models.families.cases import SIZES, Case

NO_EFFECT = {"use_associative_scan", "use_mamba_kernels", "use_mambapy"}

CASES = [
    Case(
        "mini",
        "JambaForCausalLM",
        SIZES
        | {"num_hidden_layers": 3, "attn_layer_period": 3, "attn_layer_offset": 1, "sliding_window": None}
        | {"num_experts": 5, "expert_layer_offset": 0, "mamba_d_state": 7, "mamba_dt_rank": 6},
    ),
    Case(
        "without-experts",
        "JambaForCausalLM",
        SIZES
        | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
        | {"mamba_proj_bias": True, "mamba_conv_bias": False, "mamba_d_conv": 2, "tie_word_embeddings": True},
    ),
]
