"""Every family in every kind of layout has the bits of one device, and so is as near to transformers."""

from functools import cache

import pytest
import torch

from greenroom.messages.layout import Layout
from greenroom.models import registry
from tests.models.families.cases import THOROUGH, every_case, families
from tests.models.shares.layouts import ONE, PROMPTS, fewest_slices, name_of, recite, result_of

FIRSTS = {name: x.CASES[0] for name, x in families().items()}
FALLBACKS = {case.name: case for case in families()["fallback"].CASES}
# A tied head, and in the fallback sinks, a head's bias and experts.
OTHERS = {"tied": families()["llama"].CASES[1]} | {name: FALLBACKS[name] for name in ("granite_swa", "phi", "olmoe")}
CASES = FIRSTS | OTHERS
MIXTURES = ["deepseek_v2", "deepseek_v3", "gemma4", "gpt_oss", "jamba", "llama4", "mixtral", "qwen3_moe"]


def named(*names):
    return [pytest.param(CASES[name], id=name) for name in names]


@cache
def on_one_device(folder):
    return result_of(ONE, folder, recite)


def assert_same_bits(saved, layout):
    picks = result_of(layout, saved.folder, recite)
    assert picks == on_one_device(saved.folder)
    scored = torch.tensor([score.chosen for score in picks[0][0].scores])
    expected = saved.logprobs(PROMPTS[0])[range(len(scored)), PROMPTS[0][1 : 1 + len(scored)]]
    assert (scored - expected).abs().max() < 1e-3


@pytest.mark.parametrize("case", every_case() if THOROUGH else named(*CASES))
def test_slices_and_stages(case, saved):
    stages = 2 if registry.has_family(case.architecture) else 1
    assert_same_bits(saved, Layout(fewest_slices(saved.folder), stages))


@pytest.mark.parametrize("case", named("llama", "mamba2", "qwen3_next"))
def test_slices_that_outnumber_the_heads_of_keys(saved):
    assert_same_bits(saved, Layout(6))


@pytest.mark.parametrize("case", named("qwen3_next"))
def test_a_stage_for_each_layer_though_each_then_lacks_a_cache_group(saved):
    assert_same_bits(saved, Layout(1, 3))


@pytest.mark.parametrize("layout", [Layout(2, whole_experts=True), Layout(1, 2, 2, whole_experts=True)], ids=name_of)
@pytest.mark.parametrize("case", named(*MIXTURES if THOROUGH else ["gpt_oss", "llama4"]))
def test_whole_experts(saved, layout):
    assert_same_bits(saved, layout)


@pytest.mark.parametrize("case", named("olmoe"))
def test_whole_experts_in_the_fallback(saved):
    assert_same_bits(saved, Layout(2, whole_experts=True))
