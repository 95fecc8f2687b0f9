from tests.models.families.cases import VOCAB_SIZE, Case

NO_EFFECT = {
    *("attn_pdrop", "embd_pdrop", "resid_pdrop"),
    *("summary_activation", "summary_first_dropout", "summary_proj_to_labels", "summary_type", "summary_use_proj"),
    "reorder_and_upcast_attn",  # It asks for scores in float32, which they always are.
}

GPT2 = {"vocab_size": VOCAB_SIZE, "n_embd": 70, "n_head": 5, "n_layer": 2, "n_positions": 301}
OTHERWISE = {"n_inner": 139, "activation_function": "relu", "layer_norm_epsilon": 0.01, "tie_word_embeddings": False}

CASES = [
    Case("small", "GPT2LMHeadModel", GPT2, rename=lambda name: name.removeprefix("transformer.")),
    Case(
        "scaled-by-layer",
        "GPT2LMHeadModel",
        GPT2 | OTHERWISE | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
    ),
]
