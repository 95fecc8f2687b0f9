"""Every family in every kind of layout has the bits of one device, and so is as near to transformers."""

from functools import cache

import pytest
import torch

from greenroom.messages.layout import Layout
from greenroom.models.errors import ModelError
from greenroom.models.loading import Checkpoint
from tests.models.families.cases import THOROUGH, first_cases
from tests.models.shares.layouts import ONE, PROMPTS, name_of, recite, result_of

# The last has more slices than most of the models have KV heads.
LAYOUTS = [Layout(2, 2), Layout(3), Layout(2, whole_experts=True), Layout(1, 2, 2, whole_experts=True), Layout(6)]
if THOROUGH:
    LAYOUTS += [Layout(2), Layout(1, 2), Layout(3, 2), Layout(1, 3), Layout(2, 2, 2, whole_experts=True)]


@cache
def on_one_device(folder):
    return result_of(ONE, folder, recite)


def fits(layout, folder):
    try:
        Checkpoint(folder, "float32", rank=layout.ranks_of()[0])
    except ModelError as error:
        assert "doesn't divide" in str(error) or "has none" in str(error) or "the fallback" in str(error)
        return False
    return True


@pytest.mark.parametrize("case", first_cases())
def test_each_layout_that_divides_has_the_bits_of_one_device_and_matches_transformers(saved):
    layouts = [layout for layout in LAYOUTS if fits(layout, saved.folder)]
    for layout in layouts:
        picks = result_of(layout, saved.folder, recite)
        assert picks == on_one_device(saved.folder), name_of(layout)
        scored = torch.tensor([score.chosen for score in picks[0][0].scores])
        expected = saved.logprobs(PROMPTS[0])[range(len(scored)), PROMPTS[0][1 : 1 + len(scored)]]
        assert (scored - expected).abs().max() < 1e-3
