"""Checkpoints for tests: tiny random ones, and real ones from the hub."""

import json
from pathlib import Path
from typing import Any

END_OF_TURN = "<|im_end|>"
SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", END_OF_TURN]
EOS_TOKEN_ID = SPECIAL_TOKENS.index(END_OF_TURN)
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

# No size is a multiple of a vector or a panel, so that every kernel's tail runs.
TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 509,
    "hidden_size": 78,
    "intermediate_size": 139,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 18,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": EOS_TOKEN_ID,
}


def real_checkpoint(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.jinja"], ignore_patterns="*/*"))


def tiny_checkpoint(folder: Path, *, seed: int = 0, dtype: str = "bfloat16", shards: int = 1, **config: Any) -> Path:
    """Writes a random Llama with a tokenizer. `config` goes into config.json, over the defaults."""
    folder.mkdir(parents=True, exist_ok=True)
    dtype = str(dtype).removeprefix("torch.")
    config = TINY_CONFIG | {"dtype": dtype} | config
    _write_json(folder / "config.json", config)
    _write_json(folder / "generation_config.json", {"eos_token_id": config["eos_token_id"]})
    _write_weights(folder, _shapes(config), seed, dtype, shards)
    write_tokenizer(folder, config["vocab_size"])
    return folder


def _write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2))


def _shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config["head_dim"] or width // heads
    query_width, kv_width = heads * head_dim, (config["num_key_value_heads"] or heads) * head_dim
    projections = {
        "self_attn.q_proj": (query_width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, query_width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], width), "model.norm.weight": (width,)}
    for layer in range(config["num_hidden_layers"]):
        for norm in "input_layernorm", "post_attention_layernorm":
            shapes[f"model.layers.{layer}.{norm}.weight"] = (width,)
        for name, shape in projections.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if config.get("mlp_bias" if name.startswith("mlp") else "attention_bias"):
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], width)
    return shapes


def _write_weights(folder: Path, shapes: dict[str, tuple[int, ...]], seed: int, dtype: str, shards: int) -> None:
    import torch
    from safetensors.torch import save_file

    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=generator)
        # A gain above 1 makes attention pick out single tokens, so that a wrong key or position changes the answer.
        scaled = noise * 1.5 / shape[1] ** 0.5 if len(shape) == 2 else noise * 0.2 + ("norm" in name)
        tensors[name] = scaled.to(getattr(torch, dtype))

    files = [f"model-{shard + 1:05}-of-{shards:05}.safetensors" for shard in range(shards)]
    files = files if shards > 1 else ["model.safetensors"]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        save_file(
            {name: tensors[name] for name in tensors if weight_map[name] == file}, folder / file, {"format": "pt"}
        )
    if shards > 1:
        _write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """The special tokens, every byte, and then pairs of letters until the vocabulary is full."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = "etaoinshrdlcumwfgypbvkjxqz"
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = [(first, second) for first in "Ġ" + letters for second in letters][: max(0, vocab_size - len(tokens))]
    tokens += [first + second for first, second in merges]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_json(
        folder / "tokenizer_config.json",
        {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TURN, "chat_template": CHAT_TEMPLATE},
    )
