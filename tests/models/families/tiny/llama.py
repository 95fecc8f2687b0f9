from tests.models.families.cases import SIZES, Case

NO_EFFECT = {"pretraining_tp"}  # How training sliced the matmuls.

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}

CASES = [
    Case(
        "3.1",
        "LlamaForCausalLM",
        SIZES | {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    ),
    Case(
        "tied-with-biases",
        "LlamaForCausalLM",
        SIZES | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
        rename=lambda name: name.removeprefix("model."),
    ),
]
