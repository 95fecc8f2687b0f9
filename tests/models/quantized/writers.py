"""Quantizing with the libraries that the tests depend on. Every code, scale and name is the library's own work.

A writer quantizes the checkpoint in `folder`, in place. It returns the weights that it quantized, as the library
dequantizes them, in float32.
"""

import json
from types import SimpleNamespace
from unittest.mock import patch

import torch
from safetensors.torch import load_file, save_file
from torch import nn

# What published recipes leave alone: embeddings, the head, routers, and matrices that are no linear layer's.
NOT_LINEAR = ("embed", "wte", "wpe", "vision", "multi_modal")
USUALLY_IGNORED = ("lm_head", "re:.*[.](gate|router|router.proj|shared_expert_gate)$")


def read(folder):
    """Copies, since the file is mapped and is about to be written over."""
    return {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}


def write(folder, tensors, **config):
    save_file({name: x.contiguous() for name, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


def linear_layers(tensors):
    """A tree of modules with the checkpoint's names. transformers' own tree fuses experts, which no file does."""
    root = nn.Module()
    for name, weight in tensors.items():
        *parents, leaf, kind = name.split(".")
        if kind == "weight" and weight.dim() == 2 and not any(word in name for word in NOT_LINEAR):
            parent = root
            for step in parents:
                if not hasattr(parent, step):
                    parent.add_module(step, nn.ModuleList())
                parent = getattr(parent, step)
            parent.add_module(leaf, nn.Linear(*reversed(weight.shape), bias=False, device="meta"))
            getattr(parent, leaf).weight = nn.Parameter(weight, requires_grad=False)
    return root


def compressed_tensors(folder, *schemes, ignore=()):
    """Rounds to nearest. A scheme is a preset's name, or (name, targets, changes to the preset's `weights`)."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tensors = read(folder)
    model = linear_layers(tensors)
    groups = {f"group_{number}": _scheme(*x if isinstance(x, tuple) else [x]) for number, x in enumerate(schemes)}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=[*USUALLY_IGNORED, *ignore]))
    layers = {name: x for name, x in model.named_modules() if hasattr(x, "quantization_scheme")}
    for name, layer in layers.items():
        _calibrate(layer)
        del tensors[f"{name}.weight"]
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write(folder, tensors | model.state_dict())
    compressor.update_config(folder)
    return {f"{name}.weight": _decompressed(layer) for name, layer in layers.items()}


def _scheme(preset, targets=("Linear",), changes=None):
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, list(targets))
    scheme.weights = QuantizationArgs(**scheme.weights.model_dump(exclude_unset=True) | (changes or {}))
    return scheme


def _calibrate(layer):
    """The library leaves it to its caller to find the range of the weights that share each scale."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, args, global_scale = layer.weight, layer.quantization_scheme.weights, None
    rows, inputs = weight.shape
    whole = (rows, inputs) if args.strategy == "tensor" else (1, inputs)
    tile = args.block_structure or ((1, args.group_size) if (args.group_size or 0) > 0 else whole)
    low, high = (sign * nn.functional.max_pool2d(sign * weight[None], tile, ceil_mode=True)[0] for sign in (-1, 1))
    if args.strategy == "tensor_group":
        global_scale = layer.weight_global_scale.data = generate_gparam(low.min(), high.max())
    scale, zero = calculate_qparams(low, high, args, global_scale)
    for name, parameter in layer.named_parameters():
        if name in ("weight_scale", "weight_zero_point"):
            parameter.data.copy_((scale if name == "weight_scale" else zero).view(parameter.shape))
        elif name.startswith("input_"):
            parameter.data.fill_(3)  # Activations are not quantized here, so this must have no effect.


def _decompressed(layer):
    """With its scales widened first, or the library would round the products to bfloat16."""
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.compressors.nvfp4 import base as fp4

    if layer.weight_scale.dtype in (torch.bfloat16, torch.float16):
        layer.weight_scale.data = layer.weight_scale.float()
    unpack = fp4.unpack_fp4_from_uint8
    with patch.object(fp4, "unpack_fp4_from_uint8", lambda *arguments: unpack(*arguments, dtype=torch.float32)):
        decompress_module(layer)
    return layer.weight.data.float()  # MXFP8's come in bfloat16, which holds them exactly.


def transformers_fp8(folder, block, skipped=(), **options):
    """The format of DeepSeek-V3's and Qwen3's FP8 checkpoints.

    DeepSeek's has matrices that end in part of a block. transformers takes whole blocks only, so it sees them padded.
    """
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    tensors, dequantized = read(folder), {}
    layers = {name: x.weight.data for name, x in linear_layers(tensors).named_modules() if isinstance(x, nn.Linear)}
    skipped = [name for name in layers if name.endswith(("lm_head", ".gate", *skipped))]
    config = FineGrainedFP8Config(weight_block_size=block, modules_to_not_convert=skipped, **options)
    quantizer = SimpleNamespace(quantization_config=config)
    for name in layers.keys() - skipped:
        key, (rows, inputs) = f"{name}.weight", layers[name].shape
        padded = (
            nn.functional.pad(layers[name], (0, -inputs % block[1], 0, -rows % block[0])) if block else layers[name]
        )
        coded = Fp8Quantize(quantizer).convert({key: padded})
        tensors |= coded | {key: coded[key][:rows, :inputs]}
        dequantized[key] = Fp8Dequantize(quantizer)._dequantize_one(*coded.values(), torch.float32)[:rows, :inputs]
    write(folder, tensors, quantization_config=config.to_dict())
    return dequantized


def gpt_oss_mxfp4(folder):
    """transformers can write this on a GPU only, so the codes and scales are random, and it reads them."""
    from transformers import Mxfp4Config
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, dequantized, generator = read(folder), {}, torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(121, 125, shape, generator=generator, dtype=torch.uint8)
        dequantized[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    write(folder, tensors, quantization_config=Mxfp4Config(modules_to_not_convert=skipped).to_dict())
    return dequantized
