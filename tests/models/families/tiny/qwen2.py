from tests.models.families.cases import SIZES, WINDOW, Case

NO_EFFECT = set()

WINDOWED = {"sliding_window": WINDOW, "max_window_layers": 1, "rope_theta": 1e6}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}

CASES = [
    Case("windowed", "Qwen2ForCausalLM", SIZES | WINDOWED | {"use_sliding_window": True}),
    Case(
        "2.5",
        "Qwen2ForCausalLM",
        {name: size for name, size in SIZES.items() if name != "head_dim"}
        | WINDOWED
        | {"hidden_size": 84, "use_sliding_window": False, "tie_word_embeddings": True, "rope_scaling": YARN},
    ),
]
