import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from greenroom.messages.model import PAGE_TOKENS, CacheGroup
from greenroom.models import registry
from greenroom.models.errors import ModelError
from greenroom.models.loading import Checkpoint
from tests.models.arena import digest_of
from tests.models.families.tiny import deepseek_v2, deepseek_v3

V2, V3 = deepseek_v2.CASES[0], deepseek_v3.CASES[0]


def build(case, **options):
    config = {"architectures": [case.architecture], **case.options, **options}
    return registry.build(json.dumps(config).encode(), "bfloat16", None)


def test_the_cache_holds_only_a_latent_and_a_rotary_key_for_each_token():
    cache = build(V3, kv_lora_rank=512, qk_rope_head_dim=64).cache
    assert cache.describe() == (CacheGroup("latent", (0, 1)),)
    assert cache.page_bytes == 2 * PAGE_TOKENS * (512 + 64) * torch.bfloat16.itemsize


def test_the_layer_that_predicts_a_further_token_is_left_unread(save, tmp_path):
    plain = save(V3).folder
    folder = shutil.copytree(plain, tmp_path / "with")
    tensors = load_file(folder / "model.safetensors")
    extra = {name.replace("layers.1.", "layers.2."): x.clone() for name, x in tensors.items() if "layers.1." in name}
    save_file(tensors | extra | {"model.layers.2.eh_proj.weight": torch.ones(78, 156)}, folder / "model.safetensors")
    assert digest_of(Checkpoint(folder, "auto")) == digest_of(Checkpoint(plain, "auto"))


@pytest.mark.parametrize(
    ("case", "option", "value"),
    [
        (V2, "scoring_func", "sigmoid"),
        (V2, "topk_method", "noaux_tc"),
        (V2, "n_group", None),
        (V2, "rope_interleave", False),
        (V3, "scoring_func", "softmax"),
        (V3, "topk_method", "greedy"),
        (V3, "moe_layer_freq", 2),
        (V3, "num_key_value_heads", 2),
    ],
)
def test_a_value_that_is_not_implemented_is_refused_by_its_option(case, option, value):
    with pytest.raises(ModelError, match=option):
        build(case, **{option: value})
