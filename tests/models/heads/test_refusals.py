"""A head that doesn't fit its model is refused with the reason."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from greenroom.actors.executor.checkpoints import open_checkpoint
from greenroom.messages.config import Options
from greenroom.messages.speculation import Speculation
from greenroom.models.errors import ModelError
from greenroom.models.registry import find_device
from tests.checkpoints import tiny_checkpoint
from tests.models.heads.cases import DEEPSEEK, FEWER_TOKENS


def load(folder, speculation, **options):
    checkpoint = open_checkpoint(Options(str(folder), speculative_config=speculation, **options), folder, find_device())
    checkpoint.load_privately(1)
    return checkpoint


def edited(source, folder, options, tensors=None):
    """A tensor that is given as None is left out."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | options))
    tensors = load_file(folder / "model.safetensors") | (tensors or {})
    save_file({name: x for name, x in tensors.items() if x is not None}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("options", "tensors", "reason"),
    [
        ({"hidden_size": 64}, {}, "hidden states of size 64, and the model's have 78"),
        ({"hidden_size": 64, "target_hidden_size": 78}, {}, "lacks an embed_tokens"),
        ({"vocab_size": 600}, {}, "vocabulary of 600 tokens, and the model has 509"),
        ({"draft_vocab_size": 510}, {}, "draft_vocab_size of 510"),
        ({"num_hidden_layers": 2}, {}, "it has 2 layers"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 16, 29]}, {}, r"layers \[2, 16, 29\], and the model has 8"),
        ({"eagle_aux_hidden_state_layer_ids": [2, 4]}, {}, "fc.weight has the shape"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": "all"}}, {}, "eagle_aux_hidden_state_layer_ids"),
        ({"speculators_model_type": "dflash"}, {}, "of the type 'dflash'"),
        ({}, {"midlayer.hidden_norm.weight": None}, "not an EAGLE-3 head"),
        ({}, {"d2t": None}, "lacks the tensor d2t"),
        ({}, {"d2t": torch.full_like(FEWER_TOKENS, 100)}, "d2t leads outside the model's 509 tokens"),
        ({}, {"d2t": torch.full_like(FEWER_TOKENS, -1)}, "d2t leads outside"),
    ],
)
def test_an_eagle3_head(headed, tmp_path, options, tensors, reason):
    headed = headed("eagle")
    with pytest.raises(ModelError, match=reason):
        load(
            headed.folder,
            Speculation("eagle3", model=str(edited(headed.speculation.model, tmp_path, options, tensors))),
        )


def test_a_head_that_is_only_a_pickle(headed, tmp_path):
    headed = headed("eagle")
    (edited(headed.speculation.model, tmp_path, {}) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="no safetensors weights"):
        load(headed.folder, Speculation("eagle3", model=str(tmp_path)))


def test_a_model_with_no_multi_token_layer(headed, save, tmp_path):
    without = edited(headed("deepseek").folder, tmp_path / "without", {"num_nextn_predict_layers": 0})
    for folder, reason in (
        (tiny_checkpoint(tmp_path / "llama"), "the family of LlamaForCausalLM defines none"),
        (save(DEEPSEEK).folder, "lacks the tensor model.layers.2."),
        (without, "sets num_nextn_predict_layers to 0"),
    ):
        with pytest.raises(ModelError, match=f"no multi-token layer to draft with: .*{reason}"):
            load(folder, Speculation("mtp"))


@pytest.mark.parametrize("name", ["eagle", "speculators", "deepseek"])
@pytest.mark.parametrize("options", [{}, {"quantization": "int4"}, {"load_format": "dummy"}], ids=str)
def test_one_that_fits_is_loaded_with_its_model(headed, name, options):
    info = load(headed(name).folder, headed(name).speculation, **options).info
    assert info.draft.quantization == (options.get("quantization", "int8") if name == "deepseek" else "int8")
