"""Anthropic's messages and content blocks, as turns."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

import msgspec

from greenroom.gateway.anthropic.signatures import hidden_thought
from greenroom.gateway.errors import ApiError
from greenroom.messages.prompts import Call, Turn

# Claude Code opens its system prompt with this line. It differs in each request, so no prefix would ever be cached.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


class Source(msgspec.Struct):
    type: str
    data: str | None = None
    content: "Content | None" = None


class Block(msgspec.Struct):
    """The fields of every kind of block that is read."""

    type: str
    text: str | None = None
    thinking: str | None = None
    signature: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: "Content | None" = None
    is_error: bool | None = None
    tool_name: str | None = None
    title: str | None = None
    context: str | None = None
    source: Source | str | None = None

    def texts(self) -> Iterable[str | None]:
        match self:
            case Block(type="text", text=str(text)) | Block(type="tool_reference", tool_name=str(text)):
                return [text]
            case Block(type="document", source=Source(type="text" | "content") as source):
                return [self.title, self.context, *_texts(source.data or source.content)]
            case Block(type="search_result", source=str(source)):
                return [self.title, source, *_texts(self.content)]
        raise ApiError(f"This model reads only text, and a block of type `{self.type[:50]}` here has none.", "messages")

    def call(self) -> Call:
        if not (self.id and self.name):
            raise ApiError("A `tool_use` block needs an `id` and a `name`.", "messages")
        return Call(self.id, self.name, msgspec.json.encode(self.input or {}).decode())

    def result(self) -> Turn:
        if not self.tool_use_id:
            raise ApiError("A `tool_result` block needs a `tool_use_id`.", "messages")
        texts = _texts(self.content)
        if self.is_error:  # No template has a place for the flag.
            texts = ("Error: " + "\n".join(texts),)
        return Turn("tool", texts, call_id=self.tool_use_id)


Content = str | list[Block]


class Message(msgspec.Struct):
    role: Literal["user", "assistant", "system"]
    content: Content


def turns(system: Content, messages: Sequence[Message]) -> Iterator[Turn]:
    """Messages in a row with one role are one turn, as they are to Anthropic."""
    for role, group in groupby([Message("system", system), *messages], lambda message: message.role):
        blocks = [block for message in group for block in _blocks(message.content)]
        if role == "assistant":
            yield _assistant_turn(blocks)
        elif role == "user":
            yield from _user_turns(blocks)
        elif texts := tuple(filter(None, (_BILLING_HEADER.sub("", text) for text in _texts(blocks)))):
            yield Turn("system", texts)


def _assistant_turn(blocks: list[Block]) -> Turn:
    thoughts = [block.thinking or hidden_thought(block.signature or "") for block in blocks if block.type == "thinking"]
    return Turn(
        "assistant",
        _texts([block for block in blocks if block.type not in ("thinking", "redacted_thinking", "tool_use")]),
        thought="\n".join(filter(None, thoughts)) or None,
        calls=tuple(block.call() for block in blocks if block.type == "tool_use"),
    )


def _user_turns(blocks: list[Block]) -> list[Turn]:
    """Templates want results straight after their calls."""
    results = [block.result() for block in blocks if block.type == "tool_result"]
    texts = _texts([block for block in blocks if block.type != "tool_result"])
    return [*results, Turn("user", texts)] if texts or not results else results


def _blocks(content: Content | None) -> list[Block]:
    return [Block("text", content)] if isinstance(content, str) else content or []


def _texts(content: Content | None) -> tuple[str, ...]:
    return tuple(text for block in _blocks(content) for text in block.texts() if text)
