from tests.models.families.cases import SIZES, Case

NO_EFFECT = set()

HYBRID = SIZES | {
    "head_dim": 24,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 11,
    "linear_value_head_dim": 13,
}
EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 21,
    "shared_expert_intermediate_size": 35,
}

CASES = [
    Case(
        "80b",
        "Qwen3NextForCausalLM",
        HYBRID
        | EXPERTS
        | {"num_hidden_layers": 3, "full_attention_interval": 2, "mlp_only_layers": [], "use_sliding_window": False}
        | {"partial_rotary_factor": 0.25, "rope_theta": 10_000_000, "rope_scaling": None},
    ),
    Case(
        "with-biases-and-plain-mlps",
        "Qwen3NextForCausalLM",
        HYBRID
        | EXPERTS
        | {"layer_types": ["full_attention", "linear_attention"], "attention_bias": True, "linear_conv_kernel_dim": 3}
        | {"decoder_sparse_step": 2, "norm_topk_prob": False, "partial_rotary_factor": 0.5},
    ),
]
