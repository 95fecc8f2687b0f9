import gc
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from greenroom.models import registry
from greenroom.models.loading import Checkpoint

# GPT-2's matrices are transposed while loading, which is the costly way: each is read whole.
CONFIG = {"architectures": ["GPT2LMHeadModel"], "vocab_size": 512, "n_embd": 1024, "n_head": 8, "n_layer": 4}


def resident_bytes():
    """Less the libraries' code, which is read in as it first runs."""
    status = Path("/proc/self/status").read_text()
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s*(\d+) kB", status))) << 10


def peak_growth_bytes(action):
    """By the kernel's own high-water mark, which no brief copy escapes."""

    def peak_bytes():
        return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10

    Path("/proc/self/clear_refs").write_text("5")
    before_bytes = peak_bytes()
    action()
    return peak_bytes() - before_bytes


def as_bfloat16(name, shape):
    return {name: torch.ones(shape, dtype=torch.bfloat16)}


def write_a_shard_for_each_layer(folder, config=CONFIG, stored=as_bfloat16):
    (folder / "config.json").write_text(json.dumps(config))
    weights = registry.build(json.dumps(config).encode(), "bfloat16", None).weights
    shapes = {part.name: part.shape for weight in weights.declared for part in weight.parts}
    files = {name: "".join(re.findall(r"\.h\.(\d)", name)) + "-shard.safetensors" for name in shapes}
    for file in set(files.values()):
        each = (stored(name, shape) for name, shape in shapes.items() if files[name] == file)
        save_file({name: x for tensors in each for name, x in tensors.items()}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def write_gptq_shards(folder):
    """With act-order and zero points, whose unpacking makes the most copies."""
    options = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": True}
    write_a_shard_for_each_layer(folder, CONFIG | {"quantization_config": options, "n_inner": 8192}, as_gptq)


def as_gptq(name, shape):
    if ".h." not in name or len(shape) == 1:
        return as_bfloat16(name, shape)
    (inputs, outputs), module = shape, name.removesuffix(".weight")
    return {
        f"{module}.qweight": torch.ones(inputs // 8, outputs, dtype=torch.int32),
        f"{module}.qzeros": torch.ones(inputs // 128, outputs // 8, dtype=torch.int32),
        f"{module}.scales": torch.ones(inputs // 128, outputs, dtype=torch.float16),
        f"{module}.g_idx": torch.arange(inputs, dtype=torch.int32) % (inputs // 128),
    }


@pytest.mark.parametrize("write", [write_a_shard_for_each_layer, write_gptq_shards])
def test_many_threads_load_within_the_weights_and_one_shard(tmp_path, write):
    write(tmp_path)
    checkpoint = Checkpoint(tmp_path, "auto")
    weight_bytes, shard_bytes = checkpoint.info.weight_bytes, max(file.stat().st_size for file in tmp_path.iterdir())
    gc.collect()
    before_bytes, samples = resident_bytes(), []
    checkpoint.load_privately(16, lambda _: samples.append(resident_bytes()))
    assert weight_bytes / 2 < max(samples) - before_bytes < weight_bytes + shard_bytes
    gc.collect()  # By now the libraries' code is in, so the mark counts only data.
    assert weight_bytes / 2 < peak_growth_bytes(lambda: checkpoint.load_privately(16)) < weight_bytes + shard_bytes
