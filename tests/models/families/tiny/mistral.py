from tests.models.families.cases import SIZES, WINDOW, Case

NO_EFFECT = set()

PIXTRAL = {
    "model_type": "pixtral",
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
}

CASES = [
    Case("v0.1", "MistralForCausalLM", SIZES | {"sliding_window": WINDOW, "rms_norm_eps": 1e-5}),
    Case(
        "ministral",
        "MinistralForCausalLM",
        SIZES | {"sliding_window": WINDOW, "layer_types": ["full_attention", "sliding_attention"], "rope_theta": 1e8},
    ),
    Case(
        "small-3.1",
        "Mistral3ForConditionalGeneration",
        {
            "text_config": SIZES | {"model_type": "mistral", "sliding_window": None, "rope_theta": 1e9},
            "vision_config": PIXTRAL,
            "tie_word_embeddings": False,
        },
    ),
]
