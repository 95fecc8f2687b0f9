from tests.models.families.cases import SIZES, WINDOW, Case

NO_EFFECT = set()

MIXTURE = SIZES | {"num_experts": 11, "num_experts_per_tok": 3, "moe_intermediate_size": 27}

CASES = [
    Case("a3b", "Qwen3MoeForCausalLM", MIXTURE | {"norm_topk_prob": True, "mlp_only_layers": [], "rope_theta": 1e6}),
    Case(
        "some-layers-dense",
        "Qwen3MoeForCausalLM",
        MIXTURE
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
        | {"use_sliding_window": True, "sliding_window": WINDOW, "attention_bias": True, "tie_word_embeddings": True},
    ),
]
