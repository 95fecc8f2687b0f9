"""From a model's name to a folder that holds its files."""

import json
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from hashlib import blake2b
from pathlib import Path

from greenroom.models.adapters.files import ADAPTER_FILES
from greenroom.models.errors import ModelError
from greenroom.models.headers import AUTO_GPTQ_FILE, INDEX_FILE, SINGLE_FILE

_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "vocab.txt",
    "sentencepiece.bpe.model",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)
_QUANTIZATION_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_POOLING_FILES = ("modules.json", "config_sentence_transformers.json", "sentence_*_config.json", "[0-9]_*/config.json")
_SMALL_FILES = ["config.json", *_QUANTIZATION_FILES, *_POOLING_FILES, *_TOKENIZER_FILES]
WEIGHT_FILES = ["model*.safetensors", AUTO_GPTQ_FILE, "[0-9]_*/model.safetensors", INDEX_FILE]
_CODE_FILES = "*.py"


def find_model(model: str, revision: str | None = None, *, weights: bool = True, code: bool = False) -> Path:
    """A folder is used as it is. A hub model that is already on disk starts with no network."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists():
        raise ModelError(f"{model} is a file: give the folder that holds config.json and the weights")
    if model.startswith(("/", ".", "~")):
        raise ModelError(f"there is no folder {model}")
    files = _SMALL_FILES + WEIGHT_FILES * weights + [_CODE_FILES] * code
    return _whole_snapshot(model, revision or "main", files) or _download(model, revision, files)


def find_adapter(name: str) -> Path:
    """As `find_model`, for a PEFT adapter."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.resolve()
    if path.exists() or name.startswith(("/", ".", "~")):
        raise ModelError(f"there is no adapter folder {name}")
    return _whole_snapshot(name, "main", ADAPTER_FILES) or _download(name, None, ADAPTER_FILES)


def tokenizer_digest(folder: Path, *, code: bool = False) -> str:
    """Covers all but the weights that shapes an answer: the tokenizer, chat template, defaults and trusted code."""
    digest = blake2b(digest_size=8)
    for name in (*_TOKENIZER_FILES, *sorted(path.name for path in folder.glob(_CODE_FILES) if code)):
        if (folder / name).is_file():
            digest.update(name.encode() + (folder / name).read_bytes())
    return digest.hexdigest()


def _whole_snapshot(name: str, revision: str, files: Sequence[str]) -> Path | None:
    """The usual case, read from the hub's cache without its client, whose import would hold up every actor's start."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    try:
        branch = repository / "refs" / revision
        commit = branch.read_text() if branch.exists() else revision
        listing = json.loads((repository / "trees" / f"{commit}.json").read_bytes())["files"]
        folder = repository / "snapshots" / commit
        wanted = [file for file in listing if any(fnmatchcase(file, pattern) for pattern in files)]
        return folder if all((folder / file).exists() for file in wanted) and _looks_complete(folder, files) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _download(name: str, revision: str | None, files: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download  # Slow to import, and a folder doesn't need it.

    try:
        cached = Path(snapshot_download(name, revision=revision, allow_patterns=list(files), local_files_only=True))
        has_code = _CODE_FILES not in files or any(cached.glob(_CODE_FILES))
        if _looks_complete(cached, files) and has_code and not _may_pool(cached):
            return cached
    except (OSError, ValueError):
        pass
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated: accept its terms on Hugging Face, then set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} has no revision {revision}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise ModelError(f"unknown model {name}: it is neither a folder nor found on Hugging Face") from error
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        raise ModelError(f"model {name} is not a folder, and could not be downloaded: {cause}") from error


def _may_pool(folder: Path) -> bool:
    """transformers downloads none of the pooling files, and without them the vectors would silently be others."""
    config = folder / "config.json"
    generates = rb"ForCausalLM|ForConditionalGeneration|LMHeadModel"
    return config.exists() and ((folder / "modules.json").exists() or not re.search(generates, config.read_bytes()))


def _looks_complete(folder: Path, files: Sequence[str]) -> bool:
    """An interrupted download, or another program's, leaves a snapshot with only some of the files."""
    if files == ADAPTER_FILES:
        return all((folder / name).exists() for name in files)
    index = folder / INDEX_FILE
    shards = json.loads(index.read_bytes()).get("weight_map", {}).values() if index.exists() else [SINGLE_FILE]
    present = {path.name for path in folder.iterdir() if path.exists()}
    has_vocabulary = bool({"tokenizer.json", "tokenizer.model", "vocab.txt"} & present)
    needed = {"config.json", "tokenizer_config.json", *(shards if INDEX_FILE in files else ())}
    return has_vocabulary and needed <= present
