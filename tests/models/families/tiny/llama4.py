from tests.models.families.cases import SIZES, WINDOW, Case

NO_EFFECT = {"router_jitter_noise"}

TEXT = SIZES | {"num_local_experts": 5, "intermediate_size_mlp": 91, "attention_chunk_size": WINDOW}
TUNED = {"floor_scale": 19, "attn_scale": 0.3}
LLAMA3 = {"rope_type": "llama3", "factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
VISION = {"hidden_size": 8, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
PROJECTOR = {"image_size": 28, "projector_input_dim": 8, "projector_output_dim": 8, "vision_output_dim": 8}

CASES = [
    Case(
        "maverick",
        "Llama4ForCausalLM",
        TEXT | TUNED | {"interleave_moe_layer_step": 2, "no_rope_layers": [1, 0], "use_qk_norm": False},
    ),
    Case(
        "scout",
        "Llama4ForConditionalGeneration",
        {
            "text_config": TEXT
            | TUNED
            | {"num_hidden_layers": 4, "no_rope_layers": [], "intermediate_size": 43}
            | {"rope_scaling": LLAMA3 | {"original_max_position_embeddings": 64}},
            "vision_config": VISION | PROJECTOR,
        },
    ),
    Case(
        "listed",
        "Llama4ForCausalLM",
        TEXT
        | {"moe_layers": [0], "num_experts_per_tok": 2, "no_rope_layer_interval": 2, "attention_bias": True}
        | {"layer_types": ["full_attention", "chunked_attention"], "rope_scaling": YARN}
        | TUNED
        | {"attn_temperature_tuning": False},
    ),
]
