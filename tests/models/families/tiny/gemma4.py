from tests.models.families.cases import SIZES, VOCAB_SIZE, WINDOW, Case

NO_EFFECT = set()

TEXT = SIZES | {"sliding_window": WINDOW, "global_head_dim": 42, "final_logit_softcapping": 4.0}
ROPE = {
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 9000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
SHARING = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 11,
    "vocab_size_per_layer_input": VOCAB_SIZE,
    "num_global_key_value_heads": None,
    "rope_parameters": ROPE,
}
KEYS_AS_VALUES = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 29}

CASES = [
    Case("e2b-with-experts", "Gemma4ForCausalLM", TEXT | SHARING | EXPERTS),
    Case("31b", "Gemma4ForConditionalGeneration", {"text_config": TEXT | KEYS_AS_VALUES | {"attention_bias": True}}),
    Case("12b", "Gemma4UnifiedForConditionalGeneration", {"text_config": TEXT | KEYS_AS_VALUES}),
    Case("12b-text", "Gemma4UnifiedForCausalLM", TEXT | {"num_global_key_value_heads": 1}),
]
