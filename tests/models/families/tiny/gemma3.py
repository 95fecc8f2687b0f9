from tests.models.families.cases import SIZES, WINDOW, Case

NO_EFFECT = set()

TEXT = SIZES | {"sliding_window": WINDOW, "query_pre_attn_scalar": 11}
SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}

CASES = [
    Case(
        "1b",
        "Gemma3ForCausalLM",
        TEXT
        | {"num_hidden_layers": 3, "sliding_window_pattern": 2, "rope_theta": 9000, "rope_local_base_freq": 300}
        | {"final_logit_softcapping": 4.0, "attn_logit_softcapping": None, "rope_scaling": None},
    ),
    Case(
        "4b",
        "Gemma3ForConditionalGeneration",
        {
            "text_config": TEXT | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
            "vision_config": SIGLIP | {"image_size": 28, "patch_size": 7},
            "mm_tokens_per_image": 4,
        },
    ),
]
