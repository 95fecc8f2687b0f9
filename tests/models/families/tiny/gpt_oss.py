from tests.models.families.cases import SIZES, WINDOW, Case

NO_EFFECT = set()

# The limit is low enough that some gates reach it.
MIXTURE = SIZES | {"num_local_experts": 7, "num_experts_per_tok": 3, "sliding_window": WINDOW, "swiglu_limit": 1.25}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64, "truncate": False}

CASES = [
    Case(
        "20b",
        "GptOssForCausalLM",
        MIXTURE | {"layer_types": ["sliding_attention", "full_attention"], "rope_scaling": YARN, "rope_theta": 150_000},
    ),
    Case("defaults", "GptOssForCausalLM", MIXTURE | {"max_position_embeddings": 131_072, "swiglu_alpha": 1.3}),
]
