"""Random LoRA adapters in PEFT's layout, for the tests of serving. tests/models/adapters has those that PEFT wrote."""

import json

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file


def write_adapter(folder, model, *, seed=0, rank=4, targets=("q_proj", "v_proj", "down_proj")):
    rng, tensors = np.random.default_rng(seed), {}
    for file in sorted(model.glob("*.safetensors")):
        with safe_open(file, "numpy") as weights:
            for module in (name.removesuffix(".weight") for name in sorted(weights.keys())):
                if module.endswith(targets):
                    outputs, inputs = weights.get_slice(f"{module}.weight").get_shape()
                    for letter, shape in ("A", (rank, inputs)), ("B", (outputs, rank)):
                        factor = rng.normal(size=shape, scale=0.5 / shape[1] ** 0.5).astype(np.float32)
                        tensors[f"base_model.model.{module}.lora_{letter}.weight"] = factor
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def adapter_flags(folder, model):
    """Three adapters, `red`, `green` and `blue`, which take turns in two slots."""
    ranks = {"red": 4, "green": 1, "blue": 19}
    modules = [f"{name}={write_adapter(folder / name, model, seed=rank, rank=rank)}" for name, rank in ranks.items()]
    return "--lora-modules", *modules, "--max-loras", 2
