from tests.models.families.cases import Case
from tests.models.families.tiny.qwen3_next import EXPERTS, HYBRID

NO_EFFECT = set()

ROPE = {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}
TEXT = HYBRID | {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": ROPE | {"mrope_interleaved": True, "mrope_section": [1, 1, 1]},
    "attn_output_gate": True,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
}
MOE = {name: x for name, x in (TEXT | EXPERTS).items() if name != "intermediate_size"}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 78, "patch_size": 2}

CASES = [
    Case(
        "0.8b",
        "Qwen3_5ForConditionalGeneration",
        {"text_config": TEXT | {"tie_word_embeddings": True}, "vision_config": VISION, "tie_word_embeddings": True},
    ),
    Case("122b", "Qwen3_5MoeForConditionalGeneration", {"text_config": MOE, "vision_config": VISION}),
    Case("text", "Qwen3_5ForCausalLM", TEXT | {"linear_num_key_heads": 6, "output_gate_type": "swish"}),
    Case("text-with-experts", "Qwen3_5MoeForCausalLM", MOE),
]
