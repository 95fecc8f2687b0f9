"""Tiny random heads in each published layout, with the models that they draft for."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from greenroom.messages.speculation import Speculation
from tests.models.families.cases import SIZES, VOCAB_SIZE, Case
from tests.models.families.saved import randomize
from tests.models.families.tiny import deepseek_v3, qwen3_moe

LLAMA = Case("eight-layers", "LlamaForCausalLM", SIZES | {"num_hidden_layers": 8})
WINDOWED = Case("windowed", "Gemma2ForCausalLM", SIZES | {"num_hidden_layers": 4, "sliding_window": 20})
DEEPSEEK = deepseek_v3.CASES[0]

LAYER = SIZES | {"num_hidden_layers": 1, "head_dim": 26, "rms_norm_eps": 1e-3, "rope_theta": 500.0}
FEWER_TOKENS = torch.arange(VOCAB_SIZE)[torch.arange(VOCAB_SIZE) % 7 != 3]
EVERY_NORM = dict.fromkeys(["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"], True)

# For each: its model, its layout, and the arguments of its reference.
EAGLE3 = {
    "eagle": (LLAMA, "eagle", {"layer": LAYER, "token_ids": FEWER_TOKENS}),
    "specforge": (
        WINDOWED,
        "specforge",
        {"layer": LAYER | {"attention_bias": True}, "token_ids": torch.arange(VOCAB_SIZE), "taps": [1, 2, 3]},
    ),
    "speculators": (
        LLAMA,
        "speculators",
        {"layer": LAYER | {"model_type": "qwen3", "hidden_size": 60}, "token_ids": FEWER_TOKENS, "taps": [0, 3, 4, 7]}
        | {"own_embedding": True, "target_hidden_size": SIZES["hidden_size"], **EVERY_NORM},
    ),
}
ON_EXPERTS = {
    "experts": (
        replace(qwen3_moe.CASES[0], options=qwen3_moe.MIXTURE | {"num_hidden_layers": 4}),
        "specforge",
        {"layer": LAYER, "token_ids": torch.arange(VOCAB_SIZE), "taps": [1, 2, 3]},
    )
}


class Headed(NamedTuple):
    model: torch.nn.Module
    head: torch.nn.Module
    folder: Path  # The model's.
    speculation: Speculation


def write_head(name, save, folder):
    from tests.models.heads.reference import Eagle3, MultiToken

    case, layout, arguments = (EAGLE3 | ON_EXPERTS).get(name, (DEEPSEEK, None, None))
    saved = save(case)
    head = Eagle3(saved.model, **arguments) if layout else MultiToken(saved.model)
    torch.manual_seed(1)
    randomize(head)
    if layout:
        head.save(folder, layout)
        return Headed(saved.model, head, saved.folder, Speculation("eagle3", model=str(folder)))
    head.save(folder, saved.folder)
    return Headed(saved.model, head, folder, Speculation("mtp"))
