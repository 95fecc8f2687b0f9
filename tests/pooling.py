"""Checkpoints that pool, and texts for them."""

import json

from tests.checkpoints import write_tokenizer

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

VECTOR_TOLERANCE = 2e-6  # For each element of a unit vector.
SCORE_TOLERANCE = 5e-5  # For a logit.

TEXTS = [
    "Hi",
    "The Quick Brown Fox Jumps Over The LAZY DOG.",
    "Crème brûlée à la façon de Zoë, naïve Ångström",
    "北京是中国的首都。東京は日本の首都です。서울",
    "  spaces\tand\nlines, an emoji 🎉 and a [SEP] inside  ",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometers. " * 4,
]
LONG_TEXT = " ".join(f"{word} {number}" for number, word in enumerate(["river", "stone", "cloud", "engine"] * 50))

# No size is a multiple of a vector or a panel, so that every kernel's tail runs.
_SIZES = {
    "vocab_size": 509,
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 402,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 1,
}


def tiny_pooler(folder, architecture, *, saved_as=None, **options):
    """Saves a random model, without its head and prefix if `saved_as` names another architecture. Returns it."""
    import torch
    import transformers

    from tests.models.families.saved import randomize

    transformers.logging.disable_progress_bar()
    kind = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = kind._from_config(kind.config_class(**_SIZES | options), attn_implementation="eager").eval()
    randomize(model)
    model.save_pretrained(folder)
    if saved_as:
        edit_json(folder / "config.json", architectures=[saved_as])
    _write_tokenizer(folder, token_types=architecture.startswith("Bert"))
    return model


def tiny_qwen3_embedding(folder):
    """As Qwen3-Embedding is published: named as a causal model, with no head and no prefix on its tensors."""
    model = tiny_pooler(folder, "Qwen3Model", saved_as="Qwen3ForCausalLM", num_key_value_heads=1, head_dim=18)
    write_modules(folder, {"word_embedding_dimension": 36, "pooling_mode_lasttoken": True}, "Normalize")
    edit_json(folder / "config_sentence_transformers.json", prompts={"query": "Find: ", "document": ""})
    return model


def write_modules(folder, pooling, *later):
    """In the layout that sentence-transformers had before version 5."""
    modules = [
        {"idx": index, "name": str(index), "path": f"{index}_{kind}" if index else ""}
        | {"type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(["Transformer", "Pooling", *later])
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def _write_tokenizer(folder, *, token_types):
    from tokenizers import Tokenizer, processors

    write_tokenizer(folder, _SIZES["vocab_size"])
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    first, last = "<|endoftext|>", "<|im_end|>"
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{first} $A {last}", f"{first} $A {last} $B:1 {last}:1", [(first, 0), (last, 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    inputs = ["input_ids", "attention_mask", *["token_type_ids"] * token_types]
    edit_json(folder / "tokenizer_config.json", chat_template=None, pad_token="<|im_start|>", model_input_names=inputs)
