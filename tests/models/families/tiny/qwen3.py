from tests.models.families.cases import SIZES, WINDOW, Case

NO_EFFECT = set()

CASES = [
    Case(
        "0.6b",
        "Qwen3ForCausalLM",
        SIZES | {"rope_theta": 1_000_000, "rope_scaling": None, "sliding_window": None, "tie_word_embeddings": True},
    ),
    Case(
        "windowed-with-biases",
        "Qwen3ForCausalLM",
        SIZES | {"attention_bias": True, "use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1},
    ),
]
