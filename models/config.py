"""config.json, read without transformers, whose import alone takes seconds."""

import json
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import msgspec

from greenroom.messages.model import AttentionKind
from greenroom.models.errors import ModelError

Count = Annotated[int, msgspec.Meta(gt=0, lt=2**31)]
Natural = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
SmallCount = Annotated[int, msgspec.Meta(gt=0, le=4096)]  # For what is looped over before any tensor can confirm it.
Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e38)]

FULL, SLIDING = "full_attention", "sliding_attention"
LayerTypes = tuple[Literal["full_attention", "sliding_attention"], ...]

T = TypeVar("T")
C = TypeVar("C", bound="DecoderConfig")


class Config(msgspec.Struct, frozen=True, kw_only=True):
    """The top of any config.json."""

    architectures: tuple[str, ...] | None = None
    quantization_config: dict[str, Any] | None = None
    text_config: dict[str, Any] | None = None  # A multimodal model's.


class DecoderConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A family extends this with the fields that it implements, and their defaults in transformers."""

    # Options that are refused if set. Each class adds to those of its bases, and lifts one by making it a field.
    refused: ClassVar[tuple[str, ...]] = ("per_layer_config",)

    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: SmallCount
    max_position_embeddings: Count = 2048
    tie_word_embeddings: bool = False
    is_causal: bool = True

    @property
    def context_tokens(self) -> int:
        return self.max_position_embeddings

    @property
    def short_rope_tokens(self) -> int | None:
        return None

    @classmethod
    def refused_options(cls) -> set[str]:
        named = {name for base in cls.__mro__ for name in vars(base).get("refused", ())}
        return named - set(cls.__struct_encode_fields__)


class AttentionConfig(DecoderConfig, frozen=True, kw_only=True):
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: SmallCount | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def reach(self, layer: int) -> tuple[AttentionKind, int]:
        """How far back a layer looks: the kind of its attention, and its window."""
        return "full", 0


def sliding(window: int | None) -> tuple[AttentionKind, int]:
    return ("sliding", window) if window else ("full", 0)


def listed_type(config: DecoderConfig, layer_types: tuple[T, ...], layer: int) -> T:
    if len(layer_types) != config.num_hidden_layers:
        raise ModelError(f"config.json lists {len(layer_types)} layer_types for {config.num_hidden_layers} layers")
    return layer_types[layer]


def read_config(folder: Path) -> bytes:
    try:
        return (folder / "config.json").read_bytes()
    except OSError as error:
        raise ModelError(f"can't read config.json in {folder}: {error.strerror}") from None


def decode_options(text: bytes) -> object:
    """transformers writes infinity as Python does, which is not JSON, or of late as {"__float__": "Infinity"}."""

    def untagged(options: dict[str, Any]) -> object:
        return float(str(options["__float__"])) if options.keys() == {"__float__"} else options

    return json.loads(text, object_hook=untagged)


def parse_config(text: bytes, kind: type[T]) -> T:
    try:
        options = decode_options(text)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"config.json is not valid: {error}") from None
    return convert_config(options, kind)


def convert_config(options: object, kind: type[T], within: str = "") -> T:
    try:
        return msgspec.convert(options, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise ModelError(f"config.json is not valid{within and f' in {within}'}: {error}") from None


def parse_decoder_config(text: bytes, kind: type[C]) -> C:
    """Of a multimodal model, the text part. A family that wants the rest has a field named `outer`."""
    options = parse_config(text, dict[str, Any])
    if inner := parse_config(text, Config).text_config:
        tied = {name: options[name] for name in ["tie_word_embeddings"] if options.get(name) is not None}
        options = inner | tied | {"outer": options}
    for name in sorted(kind.refused_options()):
        if options.get(name):
            raise ModelError(f"config.json sets {name}, which is not supported")
    config = convert_config(options, kind)
    if not config.is_causal:
        raise ModelError("config.json turns is_causal off, which is not supported")
    return config


def untied(text: bytes) -> bytes:
    """The same config, for a model whose head is not its embedding."""
    options, change = parse_config(text, dict[str, Any]), {"tie_word_embeddings": False}
    if options.get("text_config"):
        options["text_config"] |= change
    return json.dumps(options | change).encode()


def blinded(text: bytes) -> bytes:
    """The same config, for a checkpoint whose vision tower has been taken out, or is of no use."""
    options = parse_config(text, dict[str, Any])
    return json.dumps(options | {"vision_config": None}).encode() if options.get("vision_config") else text
