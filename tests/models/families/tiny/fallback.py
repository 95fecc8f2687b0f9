"""Architectures that have no family, each unlike the others in something that the fallback must get right."""

from tests.models.families.cases import SIZES, WINDOW, Case

IMPLIED_HEADS = {name: size for name, size in SIZES.items() if name != "head_dim"} | {"hidden_size": 84}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}


def case(model_type, architecture, options, *, leading=False):
    return Case(model_type, architecture, {"model_type": model_type, "pad_token_id": None} | options, leading=leading)


CASES = [
    # Mixed windows, parallel layers, interleaved RoPE in some of them, and scaled logits.
    case("cohere2", "Cohere2ForCausalLM", IMPLIED_HEADS | MIXED | {"logit_scale": 0.6}),
    # Norms after each layer and over all the heads.
    case("olmo2", "Olmo2ForCausalLM", SIZES, leading=True),
    # Experts that checkpoints keep one by one.
    case("olmoe", "OlmoeForCausalLM", IMPLIED_HEADS | {"num_experts": 5, "num_experts_per_tok": 2}, leading=True),
    # Fused projections, partial rotation, and a head that checkpoints name differently.
    case("gpt_neox", "GPTNeoXForCausalLM", IMPLIED_HEADS | {"hidden_size": 96, "rotary_pct": 0.25}, leading=True),
    # Biases, a tanh GELU, and a window in every layer.
    case("starcoder2", "Starcoder2ForCausalLM", SIZES | {"sliding_window": WINDOW}, leading=True),
    # Multipliers on the embedding, the residuals, attention and the logits. Its second layer has sinks.
    case(
        "granite_swa",
        "GraniteSWAForCausalLM",
        IMPLIED_HEADS | MIXED | {"embedding_multiplier": 3.0, "attention_multiplier": 0.2, "logits_scaling": 2.0},
    ),
    # A bias on the head.
    case("phi", "PhiForCausalLM", IMPLIED_HEADS | {"hidden_size": 72}),
    # Learned positions, at an offset.
    case("opt", "OPTForCausalLM", IMPLIED_HEADS | {"ffn_dim": 139, "word_embed_proj_dim": 50}),
    # Soft caps on attention and on the logits.
    case(
        "vaultgemma",
        "VaultGemmaForCausalLM",
        SIZES | MIXED | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 9},
    ),
    # Values that are narrower than the keys, which are of an odd size.
    case(
        "minicpm3",
        "MiniCPM3ForCausalLM",
        IMPLIED_HEADS
        | {"num_key_value_heads": 6, "q_lora_rank": 20, "kv_lora_rank": 22, "dim_model_base": 84}
        | {"qk_nope_head_dim": 9, "qk_rope_head_dim": 8, "v_head_dim": 11},
    ),
]
