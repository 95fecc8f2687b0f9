from tests.models.families.cases import SIZES, Case

NO_EFFECT = {"pretraining_tp"}  # How training sliced the matmuls.

YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
DEEPSEEK = {name: size for name, size in SIZES.items() if name != "head_dim"} | {
    "num_key_value_heads": 6,
    "q_lora_rank": 29,
    "kv_lora_rank": 42,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 10,
    "v_head_dim": 19,
    "rms_norm_eps": 1e-2,  # The norms within attention must not take it up.
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 21,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "moe_layer_freq": 1,
}

CASES = [
    Case(
        "grouped",
        "DeepseekV2ForCausalLM",
        DEEPSEEK
        | {
            "topk_method": "group_limited_greedy",
            "rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    Case(
        "lite",
        "DeepseekV2ForCausalLM",
        DEEPSEEK | {"q_lora_rank": None, "topk_method": "greedy", "scoring_func": "softmax", "norm_topk_prob": False},
    ),
]
