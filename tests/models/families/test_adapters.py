"""Every family with an adapter on all that it can have one on, against peft."""

import re

import pytest

from tests.models.adapters.serving import check, errors_of
from tests.models.adapters.written import Written
from tests.models.arena import Arena
from tests.models.families.cases import families, first_cases
from tests.models.families.scoring import random_tokens

WRAPPED = [pytest.param(families()[name].CASES[1], id=f"{name}-multimodal") for name in ("gemma3", "llama4")]
# In Mamba, peft refuses out_proj, and transformers reads dt_proj's weight without calling the layer.
NOT_TARGETS = re.compile(r"vision|visual|audio|multi_modal|connector|(mixer|mamba)\.(out|dt)_proj")


def all_targets(model):
    """The linear layers and the head as modules, and routers and fused experts as parameters."""
    linear = ("Linear", "Conv1D")
    modules = [name for name, x in model.named_modules() if type(x).__name__ in linear and not NOT_TARGETS.search(name)]
    parameters = [
        name
        for name, _ in model.named_parameters()
        if re.search(r"(experts\.(gate_up|down)_proj|\.(gate|router)\.weight)$", name)
        and name.removesuffix(".weight") not in modules
    ]
    return {"target_modules": modules, "target_parameters": parameters or None}


@pytest.mark.parametrize("case", first_cases() + WRAPPED)
def test_an_adapter_on_every_matrix_matches_peft(saved, tmp_path):
    written = Written(saved.model, tmp_path, r=5, lora_alpha=7, **all_targets(saved.model))
    check(written.folder, saved.folder)
    with Arena(saved.folder, "float32") as arena:
        assert errors_of(arena, written, random_tokens(70)).max() < 1e-3
