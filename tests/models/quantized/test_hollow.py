"""`greenroom doctor` sizes a checkpoint from its headers alone."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from greenroom.models.hollow import write_hollow
from greenroom.models.loading import Checkpoint
from tests.models.quantized.fixture_files import FIXTURES

SYMMETRIC = {"auto-round", "gptq-4"}  # Only the values of their zero points show that those can be dropped.


@pytest.mark.parametrize("name", sorted(path.name for path in FIXTURES.iterdir()))
def test_a_hollow_checkpoint_is_as_large_but_for_what_only_values_show(name, tmp_path):
    shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)
    file, config = tmp_path / "model.safetensors", json.loads((tmp_path / "config.json").read_text())
    tables = torch.randn(2, config["vocab_size"], config["hidden_size"]).bfloat16()
    save_file(load_file(file) | {"model.embed_tokens.weight": tables[0] + 0, "lm_head.weight": tables[1] + 0}, file)
    real_bytes, data = Checkpoint(tmp_path, "auto").info.weight_bytes, file.read_bytes()
    file.unlink()
    write_hollow(file, json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")]))
    hollow_bytes = Checkpoint(tmp_path, "auto").info.weight_bytes
    if "act-order" in name:
        assert hollow_bytes == pytest.approx(real_bytes, rel=0.05)
    elif name in SYMMETRIC:
        assert real_bytes < hollow_bytes < 1.02 * real_bytes
    else:
        assert hollow_bytes == real_bytes
