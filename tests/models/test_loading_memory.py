import json
import re
from pathlib import Path

import torch
from safetensors.torch import save_file

from greenroom.models import registry
from greenroom.models.loading import Checkpoint

# GPT-2's matrices are transposed while loading, which is the costly way: each is read whole.
CONFIG = {"architectures": ["GPT2LMHeadModel"], "vocab_size": 512, "n_embd": 1024, "n_head": 8, "n_layer": 4}


def private_bytes():
    return int(re.search(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10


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
    memory = torch.zeros(checkpoint.info.weight_bytes, dtype=torch.uint8)
    before_bytes, samples = private_bytes(), []
    checkpoint.fill(memory, 16, lambda _: samples.append(private_bytes()))
    assert 0 < max(samples) - before_bytes < max(file.stat().st_size for file in tmp_path.iterdir())
