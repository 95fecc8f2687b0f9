from tests.models.families.cases import SIZES, VOCAB_SIZE, Case

NO_EFFECT = set()

ROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [5, 3, 1]}
VISION = {"hidden_size": 36, "intermediate_size": 43, "num_heads": 3, "depth": 3, "deepstack_visual_indexes": [0, 1]}
VISION |= {"patch_size": 4, "num_position_embeddings": 25, "out_hidden_size": SIZES["hidden_size"]}
TOKENS = ("vision_start", "vision_end", "image", "video")

CASES = [
    Case(
        "2b",
        "Qwen3VLForConditionalGeneration",
        {
            "text_config": SIZES | {"rope_theta": 50, "rope_scaling": ROPE},  # Even its slowest frequency turns.
            "vision_config": VISION,
            "tie_word_embeddings": True,
            **{f"{name}_token_id": token for token, name in enumerate(TOKENS, VOCAB_SIZE - len(TOKENS))},
        },
    )
]
