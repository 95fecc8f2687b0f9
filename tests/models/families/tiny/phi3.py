from tests.models.families.cases import SIZES, WINDOW, Case

NO_EFFECT = {"embd_pdrop", "resid_pdrop"}

PHI = {name: size for name, size in SIZES.items() if name != "head_dim"} | {"hidden_size": 120}


def longrope(name, pairs):
    factors = {"short_factor": [1 + i / 9 for i in range(pairs)], "long_factor": [1 + 3 * i for i in range(pairs)]}
    return {"original_max_position_embeddings": 64, "rope_scaling": {"type": name, **factors}}


CASES = [
    Case(
        "4-mini",
        "Phi3ForCausalLM",
        PHI
        | longrope("longrope", 7)
        | {"partial_rotary_factor": 0.7, "sliding_window": 262_144, "tie_word_embeddings": True, "mlp_bias": False},
    ),
    Case("3-mini-128k", "Phi3ForCausalLM", PHI | longrope("su", 10)),
    Case("3-mini-4k", "Phi3ForCausalLM", PHI | {"sliding_window": WINDOW, "rope_scaling": None}),
]
