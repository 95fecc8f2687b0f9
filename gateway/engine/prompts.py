"""The ways in which a caller may give one prompt or many."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import msgspec

from greenroom.gateway.engine import documents
from greenroom.gateway.engine.pictures import inlined
from greenroom.gateway.errors import ApiError
from greenroom.gateway.openai.conversation import Conversation
from greenroom.messages.prompts import Prompt, Text, TokenIds

OnePrompt = str | Sequence[int] | Mapping[str, Any]
Prompts = OnePrompt | Iterable[OnePrompt]
Messages = Sequence[Mapping[str, Any]]
Conversations = Messages | Iterable[Messages]


class _Wrapped(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's form."""

    prompt: str | tuple[int, ...] | None = None
    prompt_token_ids: tuple[int, ...] | None = None


def each_prompt(prompts: Any) -> list[Any]:
    items = _items(prompts)
    return [items] if items and isinstance(items[0], Integral) else items


def each_conversation(conversations: Any) -> list[Any]:
    items = _items(conversations)
    return [items] if items and not isinstance(items[0], list | tuple) else items


def read_prompt(given: object) -> Prompt:
    document = given if isinstance(given, Mapping) else {"prompt": given}
    wrapped = documents.read(document, _Wrapped)
    prompt = wrapped.prompt if wrapped.prompt_token_ids is None else wrapped.prompt_token_ids
    if prompt is None:
        raise ApiError("A prompt must be a text or a list of token ids.", "prompt")
    return Text(prompt) if isinstance(prompt, str) else TokenIds(prompt)


def read_conversation(options: Mapping[str, object], given: object) -> Prompt:
    return documents.read({**options, "messages": inlined(given)}, Conversation).chat()


def _items(given: Any) -> list[Any]:
    given = given.tolist() if hasattr(given, "tolist") else given
    return [given] if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable) else list(given)
