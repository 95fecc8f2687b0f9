from tests.models.families.cases import SIZES, WINDOW, Case

NO_EFFECT = {"router_jitter_noise"}

CASES = [
    Case("8x7b", "MixtralForCausalLM", SIZES | {"num_local_experts": 5, "sliding_window": None}),
    Case("windowed", "MixtralForCausalLM", SIZES | {"num_experts_per_tok": 3, "sliding_window": WINDOW}),
]
