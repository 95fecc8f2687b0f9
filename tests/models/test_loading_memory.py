import gc
import json
import re
from pathlib import Path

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


def write_a_shard_for_each_layer(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG))
    weights = registry.build(json.dumps(CONFIG).encode(), "bfloat16", None).weights
    shapes = {part.name: part.shape for weight in weights.declared for part in weight.parts}
    files = {name: "".join(re.findall(r"\.h\.(\d)", name)) + "-shard.safetensors" for name in shapes}
    for file in set(files.values()):
        save_file({x: torch.ones(shapes[x], dtype=torch.bfloat16) for x in shapes if files[x] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def test_many_threads_load_within_the_weights_and_one_shard(tmp_path):
    write_a_shard_for_each_layer(tmp_path)
    checkpoint = Checkpoint(tmp_path, "auto")
    weight_bytes, shard_bytes = checkpoint.info.weight_bytes, max(file.stat().st_size for file in tmp_path.iterdir())
    gc.collect()
    before_bytes, samples = resident_bytes(), []
    checkpoint.load_privately(16, lambda _: samples.append(resident_bytes()))
    assert weight_bytes / 2 < max(samples) - before_bytes < weight_bytes + shard_bytes
