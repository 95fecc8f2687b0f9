"""How a model's hidden states become one vector, as its sentence-transformers files and its config say."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, cast, get_args

import msgspec

from greenroom.models.config import Count, convert_config, decode_options, parse_config
from greenroom.models.errors import ModelError

KEY = "greenroom_pooling"

T = TypeVar("T")
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DenseActivation = Literal["identity", "tanh", "relu", "gelu", "silu", "sigmoid"]
ScoreActivation = Literal["identity", "sigmoid", "softmax"]

# In the order in which their vectors are joined.
_MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TRANSFORMER_FILES = [f"sentence_{kind}_config.json" for kind in ("bert", "roberta", "camembert", "xlm-roberta")]
_MODULE_ORDER = re.compile("Transformer( Pooling( Dense)*( Normalize)?)?")
_GENERATING = ("text-generation", "any-to-any")
_POOLED = "sentence_embedding"


class Dense(msgspec.Struct, frozen=True):
    name: str  # Of its tensors.
    outputs: int
    activation: DenseActivation = "identity"
    bias: bool = True


class Recipe(msgspec.Struct, frozen=True, omit_defaults=True):
    modes: tuple[Mode, ...] = ()  # With none, the model's own.
    pools_prompt: bool = True
    layers: tuple[Dense, ...] = ()
    folders: tuple[str, ...] = ()  # Those that hold the layers' tensors.
    normalizes: bool = False
    dimensions: int | None = None  # The most to keep.
    labels: tuple[str, ...] = ()  # With these it is a classifier.
    activation: ScoreActivation = "identity"
    pad_id: int | None = None
    most_tokens: int | None = None
    lowers_case: bool = False
    prompts: dict[str, str] = {}
    default_prompt: str = ""


class _Marked(msgspec.Struct):
    recipe: Recipe | None = msgspec.field(name=KEY, default=None)


class _Module(msgspec.Struct):
    type: str
    path: Annotated[str, msgspec.Meta(pattern=r"^(\w[\w-]*)?\Z")] = ""

    @property
    def kind(self) -> str:
        """The library's modules have moved between its packages."""
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _ModelFile(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None
    activation_fn: str | None = None


class _TransformerFile(msgspec.Struct):
    max_seq_length: Count | None = None
    do_lower_case: bool = False
    transformer_task: str = "feature-extraction"
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, Any] | None = None
    query_length: int | None = None
    document_length: int | None = None
    query_expansion: Any = None


class _TokenizerFile(msgspec.Struct):
    model_max_length: Annotated[float, msgspec.Meta(ge=1)] | None = None  # 1e30 if there is no limit.


class _PoolingFile(msgspec.Struct):
    pooling_mode: Mode | Annotated[tuple[Mode, ...], msgspec.Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _DenseFile(msgspec.Struct):
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: Literal[False] = False
    module_input_name: str = _POOLED
    module_output_name: str | None = None


class _ClassifierConfig(msgspec.Struct):
    id2label: dict[int, str] | None = None
    num_labels: Annotated[int, msgspec.Meta(gt=0, le=1 << 20)] = 2
    problem_type: str | None = None
    pad_token_id: int | None = None
    sentence_transformers: _ModelFile | None = None
    sbert_ce_default_activation_function: str | None = None


def find_recipe(config_json: bytes) -> Recipe | None:
    return parse_config(config_json, _Marked).recipe


def has_modules(folder: Path) -> bool:
    """Whether sentence-transformers saved it to pool. A reranker that it saved to pick a word still generates."""
    return (folder / "modules.json").exists() and _read_transformer(folder).transformer_task not in _GENERATING


def with_recipe(config_json: bytes, folder: Path, *, classifies: bool) -> bytes:
    """The same config, with all that the other files say about pooling. So the weights' digest covers that."""
    config, modules = parse_config(config_json, dict[str, Any]), _read_modules(folder)
    model, transformer = _read(folder / "config_sentence_transformers.json", _ModelFile), _read_transformer(folder)
    _check_transformer(transformer)
    if len(modules) > 1:
        recipe = _embedder(folder, modules, model)
    else:
        recipe = _classifier(convert_config(config, _ClassifierConfig), model) if classifies else Recipe()
    prompts = {name: text or "" for name, text in model.prompts.items()}
    tokenizer_tokens = _read(folder / "tokenizer_config.json", _TokenizerFile).model_max_length
    recipe = msgspec.structs.replace(
        recipe,
        most_tokens=transformer.max_seq_length or (int(min(tokenizer_tokens, 1 << 31)) if tokenizer_tokens else None),
        lowers_case=transformer.do_lower_case,
        prompts=prompts,
        default_prompt=prompts.get(model.default_prompt_name or "", ""),
    )
    return json.dumps(config | {KEY: msgspec.to_builtins(recipe)}).encode()


def _read_modules(folder: Path) -> list[_Module]:
    path = folder / "modules.json"
    modules = [module for module in _read(path, list[_Module]) if module.kind != "Dropout"] if path.exists() else []
    kinds = " ".join(module.kind for module in modules)
    if modules and not _MODULE_ORDER.fullmatch(kinds):
        raise ModelError(
            f"modules.json lists {kinds.replace(' ', ', ')}, which is not supported: the modules that run are a "
            "Transformer, then Pooling, any number of Dense, and Normalize"
        )
    return modules


def _read_transformer(folder: Path) -> _TransformerFile:
    name = next((name for name in _TRANSFORMER_FILES if (folder / name).exists()), _TRANSFORMER_FILES[0])
    return _read(folder / name, _TransformerFile)


def _check_transformer(transformer: _TransformerFile) -> None:
    for name in ("processing_kwargs", "query_length", "document_length", "query_expansion"):
        if getattr(transformer, name):
            raise ModelError(f"{_TRANSFORMER_FILES[0]} sets {name}, which is not supported")
    if "message" in transformer.modality_config:
        raise ModelError(f"{_TRANSFORMER_FILES[0]} puts texts through the chat template, which is not supported")


def _embedder(folder: Path, modules: list[_Module], model: _ModelFile) -> Recipe:
    path = folder / modules[1].path / "config.json"
    flags = _read(path, dict[str, Any], required=True)
    pooling = _read(path, _PoolingFile)
    modes = pooling.pooling_mode or tuple(mode for flag, mode in _MODE_FLAGS.items() if flags.get(flag)) or "mean"
    folders = tuple(module.path for module in modules if module.kind == "Dense")
    return Recipe(
        modes=(modes,) if isinstance(modes, str) else modes,
        pools_prompt=pooling.include_prompt,
        layers=tuple(_dense(folder / name) for name in folders),
        folders=folders,
        normalizes=modules[-1].kind == "Normalize",
        dimensions=model.truncate_dim,
    )


def _dense(folder: Path) -> Dense:
    dense = _read(folder / "config.json", _DenseFile, required=True)
    if (dense.module_input_name, dense.module_output_name or _POOLED) != (_POOLED, _POOLED):
        raise ModelError(f"{folder.name} doesn't map {_POOLED} to itself, which is not supported")
    activation = _activation(dense.activation_function, get_args(DenseActivation))
    return Dense(f"{folder.name}.linear", dense.out_features, cast(DenseActivation, activation), dense.bias)


def _classifier(config: _ClassifierConfig, model: _ModelFile) -> Recipe:
    names = config.id2label or {index: f"LABEL_{index}" for index in range(config.num_labels)}
    activation: ScoreActivation = "softmax"
    if len(names) == 1:
        stated = model.activation_fn or (config.sentence_transformers or model).activation_fn
        stated = stated or config.sbert_ce_default_activation_function or "torch.nn.Sigmoid"
        activation = cast(ScoreActivation, _activation(stated, ("identity", "sigmoid")))
    elif config.problem_type in ("multi_label_classification", "regression"):
        activation = "identity" if config.problem_type == "regression" else "sigmoid"
    labels = tuple(names[index] for index in sorted(names))
    return Recipe(labels=labels, activation=activation, pad_id=config.pad_token_id)


def _activation(class_name: str, supported: tuple[str, ...]) -> str:
    name = class_name.rpartition(".")[2].lower()
    if not class_name.startswith("torch.") or name not in supported:
        raise ModelError(f"the activation {class_name} is not supported; the supported ones are {', '.join(supported)}")
    return name


def _read(path: Path, kind: type[T], *, required: bool = False) -> T:
    try:
        return msgspec.convert(decode_options(path.read_bytes()) if required or path.exists() else {}, kind)
    except OSError as error:
        raise ModelError(f"can't read {path}: {error.strerror}") from None
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ModelError(f"{path} is not valid, or not supported: {error}") from None
