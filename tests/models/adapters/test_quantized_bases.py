"""Adapters on quantized checkpoints, against peft on the dequantized model."""

import pytest
import torch

from tests.models.adapters.serving import check, errors_of
from tests.models.adapters.written import Written
from tests.models.arena import Arena
from tests.models.families.scoring import random_tokens
from tests.models.quantized.cases import named


# Inputs in another order, stacked projections that become several matmuls, and experts.
@pytest.mark.parametrize("case", named("gptq-4-asymmetric-act-order", "gptq-v2-mixed", "modelopt-nvfp4-moe"))
def test_an_adapter_matches_peft(saved, tmp_path):
    written = Written(saved.model(torch.float32), tmp_path, r=5, target_modules="all-linear")
    check(written.folder, saved.folder)
    with Arena(saved.folder, "float32") as arena:
        assert errors_of(arena, written, random_tokens(30)).max() < 1e-3
