"""What is kept of a checkpoint that scripts/make-quantized-fixtures wrote.

To keep the files small, the embeddings and the head are left out, as no library touched them. So are the dequantized
weights: their products with two fixed vectors stand for them, and change if any one weight does.
"""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.models.quantized.writers import read, write

FIXTURES = Path(__file__).with_name("fixtures")
_LEFT_OUT = ("model.embed_tokens.weight", "lm_head.weight")
_CONFIGS = ("config.json", "hf_quant_config.json", "quantize_config.json")


def products(weight):
    turns = torch.arange(weight.shape[1], dtype=torch.float64)
    return (weight.double() @ torch.stack([turns.sin(), turns.cos()], 1)).float()


def keep(name, folder, dequantized):
    assert dequantized and all(x.dtype == torch.float32 for x in dequantized.values())
    target = FIXTURES / name
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for file in filter(lambda file: (folder / file).exists(), _CONFIGS):
        shutil.copy(folder / file, target)
    save_file({name: x for name, x in read(folder).items() if name not in _LEFT_OUT}, target / "model.safetensors")
    save_file({name: products(x) for name, x in dequantized.items()}, target / "products.safetensors")


def restore(name, folder):
    """Lays a fixture over the checkpoint that it was made from. Returns the products of its weights."""
    untouched = {name: x for name, x in read(folder).items() if name in _LEFT_OUT}
    shutil.copytree(FIXTURES / name, folder, ignore=shutil.ignore_patterns("products.*"), dirs_exist_ok=True)
    write(folder, read(folder) | untouched)
    return load_file(FIXTURES / name / "products.safetensors")
