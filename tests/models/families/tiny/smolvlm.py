from tests.models.families.cases import SIZES, Case

NO_EFFECT = {"pretraining_tp"}

SIGLIP = {"hidden_size": 20, "intermediate_size": 27, "num_attention_heads": 2, "num_hidden_layers": 2}
OPTIONS = {"text_config": SIZES | {"model_type": "llama"}, "image_token_id": 600}

CASES = [
    Case(
        "256m",
        "Idefics3ForConditionalGeneration",
        OPTIONS | {"vision_config": SIGLIP | {"image_size": 32, "patch_size": 4}, "scale_factor": 2},
    ),
    Case(
        "2.2b",
        "SmolVLMForConditionalGeneration",
        OPTIONS | {"vision_config": SIGLIP | {"image_size": 47, "patch_size": 5}, "scale_factor": 3},
    ),
]
