from tests.models.families.cases import SIZES, WINDOW, Case

NO_EFFECT = set()

# The caps are low enough for random weights to reach.
CAPS = {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0, "query_pre_attn_scalar": 11}

CASES = [
    Case("9b", "Gemma2ForCausalLM", SIZES | CAPS | {"num_hidden_layers": 3, "sliding_window": WINDOW}),
    Case("defaults", "Gemma2ForCausalLM", SIZES | {"attention_bias": True}),
]
