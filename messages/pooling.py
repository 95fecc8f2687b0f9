"""Requests whose answer is one vector for the whole prompt: an embedding, or the scores of classes."""

from typing import Literal, NamedTuple

from greenroom.messages.base import Value


class Passage(Value, frozen=True, tag=True):
    """A prompt to pool. None stands for the model's default."""

    text: str | tuple[int, ...]
    pair: str | None = None  # A second text, which a classifier reads together with the first.
    field: str = "input"  # Where the client gave it, such as "documents[3]".
    add_special_tokens: bool = True
    prompt_name: str | None = None  # One of `Pooler.prompts`.
    truncation_side: Literal["left", "right"] | None = None
    most_document_tokens: int | None = None  # Of its last text, special tokens aside.
    dimensions: int | None = None
    activates: bool | None = None  # Whether an embedding is normalized, or scores go through their activation.


class Pooler(Value, frozen=True):
    """What the gateway and the tokenizer know of a model that pools."""

    dimensions: int
    labels: tuple[str, ...] = ()  # A classifier's.
    activates: bool = False
    prompts: tuple[tuple[str, str], ...] = ()  # By name, texts to put before a passage.
    default_prompt: str = ""
    pools_prompt: bool = True
    lowers_case: bool = False
    pad_id: int | None = None  # Set if the model looks past this token for a passage's end.


class Brief(NamedTuple):
    """What the executor needs of a passage, beside its tokens. It is the `shape` of the passage's one span."""

    skipped_tokens: int = 0  # So many of its first are not pooled.
    paired_tokens: int = 0  # So many of its last have the second token type.
    dimensions: int = 0  # 0 keeps all.
    activates: bool = False


def param_of(field: str) -> str:
    """The parameter that a passage's `field` lies in."""
    return field.partition("[")[0]
