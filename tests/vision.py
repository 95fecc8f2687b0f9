"""Checkpoints that read images, tiny random ones and a real one, and images for them."""

import base64
import io
import json
import random

from tests.checkpoints import TINY_CONFIG, _shapes, _write_json, _write_weights, real_checkpoint, write_tokenizer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE_PIXELS, TILE_PATCHES, TILE_TOKENS = 32, 64, 16  # Of the tiny models.

_SIGLIP = {"hidden_size": 20, "intermediate_size": 27, "num_attention_heads": 2, "num_hidden_layers": 2}
_SIGLIP |= {"image_size": TILE_PIXELS, "patch_size": 4}
_TEXT = {name: value for name, value in TINY_CONFIG.items() if name != "architectures"}
_TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message['role'] + '\\n' }}"
    "{% if message['content'] is string %}{{ message['content'] }}{% else %}"
    "{% for part in message['content'] %}{{ 'MARK' if part['type'] == 'image' else part['text'] }}{% endfor %}"
    "{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def tiny_smolvlm(folder, *, seed=0, dtype="bfloat16", vision=None, scale_factor=2, **processor):
    """It cuts a square image into 2 by 2 tiles and a whole one, and a wide image into 1 by 2 and a whole one."""
    labels = ["<global-img>", *(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))]
    ids = _write_chat(folder, "<image>", ["<image>", "<fake_token_around_image>", "<end_of_utterance>", *labels])
    vision, width = _SIGLIP | (vision or {}), _TEXT["hidden_size"]
    config = {"architectures": ["Idefics3ForConditionalGeneration"], "model_type": "idefics3", "dtype": dtype}
    config |= {"text_config": _TEXT, "vision_config": vision, "scale_factor": scale_factor}
    _write_json(folder / "config.json", config | {"image_token_id": ids["<image>"]})
    side = vision["image_size"]
    sizes = {"size": {"longest_edge": 2 * side}, "max_image_size": {"longest_edge": side}}
    _write_json(
        folder / "preprocessor_config.json", {"image_processor_type": "Idefics3ImageProcessor"} | sizes | processor
    )
    _write_json(
        folder / "processor_config.json", {"processor_class": "Idefics3Processor", "image_seq_len": TILE_TOKENS}
    )
    shapes = {name.replace("model.", "model.text_model."): shape for name, shape in _shapes(_TEXT).items()}
    shapes["model.connector.modality_projection.proj.weight"] = (width, scale_factor**2 * vision["hidden_size"])
    _write_weights(folder, shapes | _siglip_shapes("model.vision_model", vision), seed, dtype, 1)
    return folder


def tiny_gemma3(folder, *, seed=0, dtype="bfloat16", window=21, head_dim=_TEXT["head_dim"], **processor):
    """With the published checkpoints' names, and the newer layout of a processor's config."""
    from safetensors.torch import load_file, save_file

    names = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    ids = _write_chat(folder, names["boi_token"], list(names.values()), extra_special_tokens=names)
    text = _TEXT | {"model_type": "gemma3_text", "sliding_window": window, "query_pre_attn_scalar": 11}
    text |= {"num_hidden_layers": 3, "sliding_window_pattern": 2, "tie_word_embeddings": True, "head_dim": head_dim}
    vision, width = _SIGLIP | {"model_type": "siglip_vision_model", "vision_use_head": False}, text["hidden_size"]
    config = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "dtype": dtype}
    config |= {"text_config": text, "vision_config": vision, "mm_tokens_per_image": TILE_TOKENS}
    _write_json(folder / "config.json", config | {f"{name}_index": ids[token] for name, token in names.items()})
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": TILE_PIXELS, "width": TILE_PIXELS}}
    _write_json(
        folder / "processor_config.json",
        {"processor_class": "Gemma3Processor", "image_seq_length": TILE_TOKENS, "image_processor": images | processor},
    )
    norms = {"pre_feedforward_layernorm": width, "post_feedforward_layernorm": width}
    norms |= {"self_attn.q_norm": text["head_dim"], "self_attn.k_norm": text["head_dim"]}
    shapes = _shapes(text) | {f"model.layers.{x}.{name}.weight": (n,) for x in range(3) for name, n in norms.items()}
    shapes = {f"language_model.{name}": shape for name, shape in shapes.items()}
    shapes["multi_modal_projector.mm_input_projection_weight"] = (vision["hidden_size"], width)
    shapes["multi_modal_projector.mm_soft_emb_norm.weight"] = (vision["hidden_size"],)
    _write_weights(folder, shapes | _siglip_shapes("vision_tower.vision_model", vision), seed, dtype, 1)
    tensors = load_file(folder / "model.safetensors")
    centred = {name: x - 1 for name, x in tensors.items() if "norm" in name and "vision" not in name}
    save_file(tensors | centred, folder / "model.safetensors", {"format": "pt"})
    return folder


def real_smolvlm(folder, longest_edge=512):
    """Links to the real files. At its own size of 2,048 an image is up to 17 tiles, and at 512 it is one."""
    real, name = real_checkpoint(SMOLVLM), "preprocessor_config.json"
    folder.mkdir(parents=True, exist_ok=True)
    for file in real.iterdir():
        if file.name != name:
            (folder / file.name).symlink_to(file)
    _write_json(folder / name, json.loads((real / name).read_text()) | {"size": {"longest_edge": longest_edge}})
    return folder


def square(colour, side=64):
    from PIL import Image

    return Image.new("RGB", (side, side), colour)


def noise(width=48, height=48, seed=0):
    from PIL import Image

    return Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(3 * width * height))


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image, format="PNG", **options):
    """Of an image, or of a file's bytes."""
    data = image if isinstance(image, bytes) else file_of(image, format, **options)
    return f"data:image/{format.lower()};base64,{base64.b64encode(data).decode()}"


def user_says(*parts):
    """OpenAI's `messages`. A part is text, an image or a file's bytes."""
    content = [
        {"type": "text", "text": x} if isinstance(x, str) else {"type": "image_url", "image_url": {"url": data_url(x)}}
        for x in parts
    ]
    return [{"role": "user", "content": content}]


def _write_chat(folder, mark, tokens, **tokenizer_config):
    """Returns the ids of the added tokens, which are the last of the vocabulary."""
    from tokenizers import Tokenizer

    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder, _TEXT["vocab_size"] - len(tokens))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(tokens)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text()) | tokenizer_config
    _write_json(folder / "tokenizer_config.json", config | {"chat_template": _TEMPLATE.replace("MARK", mark)})
    _write_json(folder / "generation_config.json", {"eos_token_id": _TEXT["eos_token_id"]})
    return {token: tokenizer.token_to_id(token) for token in tokens}


def _siglip_shapes(prefix, config):
    width, inner, side = config["hidden_size"], config["intermediate_size"], config["patch_size"]
    modules = {"embeddings.patch_embedding": (width, 3, side, side), "post_layernorm": (width,)}
    block = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    block |= {"mlp.fc1": (inner, width), "mlp.fc2": (width, inner), "layer_norm1": (width,), "layer_norm2": (width,)}
    for layer in range(config["num_hidden_layers"]):
        modules |= {f"encoder.layers.{layer}.{name}": shape for name, shape in block.items()}
    shapes = {f"{prefix}.embeddings.position_embedding.weight": ((config["image_size"] // side) ** 2, width)}
    for name, shape in modules.items():
        shapes |= {f"{prefix}.{name}.weight": shape, f"{prefix}.{name}.bias": shape[:1]}
    return shapes
