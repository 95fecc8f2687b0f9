"""Anthropic's messages and content blocks, as turns."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from greenroom.gateway.anthropic.signatures import hidden_thought
from greenroom.gateway.errors import ApiError
from greenroom.gateway.media.content import Said, turn_of
from greenroom.messages.media import Medium
from greenroom.messages.prompts import Breakpoint, Call, Turn

# Claude Code opens its system prompt with this line. It differs in each request, so no prefix would ever be cached.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")

HOUR_S = 3600


class CacheControl(msgspec.Struct):
    type: Literal["ephemeral"]
    ttl: Literal["5m", "1h"] | None = None

    @property
    def ttl_s(self) -> int:
        return HOUR_S if self.ttl == "1h" else 300


class Source(msgspec.Struct):
    type: str
    data: str | None = None
    url: str | None = None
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
    cache_control: CacheControl | None = None

    @property
    def ttl_s(self) -> int:
        """0 if it isn't marked. A mark on a block within it counts for all of it."""
        inner = self.source.content if isinstance(self.source, Source) else self.content
        return max([self.cache_control.ttl_s if self.cache_control else 0, *(block.ttl_s for block in _blocks(inner))])

    def contents(self) -> Iterable[str | Medium | None]:
        match self:
            case Block(type="text", text=str(text)) | Block(type="tool_reference", tool_name=str(text)):
                return [text]
            case Block(type="image", source=Source(type="base64", data=str(data))):
                return [Medium("image", url=f"data:;base64,{data}")]
            case Block(type="image", source=Source(type="url", url=str(url))):
                return [Medium("image", url=url)]
            case Block(type="image"):
                reason = "An `image` block needs a `source` of type `base64` with `data`, or of type `url` with `url`."
                raise ApiError(reason, "messages")
            case Block(type="document", source=Source(type="text" | "content") as source):
                return [self.title, self.context, *_contents(source.data or source.content)]
            case Block(type="search_result", source=str(source)):
                return [self.title, source, *_contents(self.content)]
        raise ApiError(f"Only text and images are read, and this `{self.type[:50]}` block has neither.", "messages")

    def call(self) -> Call:
        if not (self.id and self.name):
            raise ApiError("A `tool_use` block needs an `id` and a `name`.", "messages")
        return Call(self.id, self.name, msgspec.json.encode(self.input or {}).decode())

    def result(self) -> Turn:
        if not self.tool_use_id:
            raise ApiError("A `tool_result` block needs a `tool_use_id`.", "messages")
        said = _contents(self.content)
        if self.is_error:  # No template has a place for the flag.
            said = [f"Error: {said[0]}", *said[1:]] if said and isinstance(said[0], str) else ["Error: ", *said]
        turn = turn_of("tool", [*map(Said, said), Said("", self.ttl_s)])
        marked = tuple(replace(point, texts=max(1, point.texts)) for point in turn.breakpoints)
        return replace(turn, call_id=self.tool_use_id, breakpoints=marked)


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
        elif (turn := _turn("system", [_unbilled(block) for block in blocks])).texts or turn.media:
            yield turn


def _turn(role: str, blocks: list[Block]) -> Turn:
    return turn_of(role, (part for block in blocks for part in (*map(Said, _contents([block])), Said("", block.ttl_s))))


def _unbilled(block: Block) -> Block:
    return replace(block, text=_BILLING_HEADER.sub("", block.text)) if block.text else block


def _assistant_turn(blocks: list[Block]) -> Turn:
    thoughts = [block.thinking or hidden_thought(block.signature or "") for block in blocks if block.type == "thinking"]
    unsaid = ("thinking", "redacted_thinking", "tool_use")
    turn = _turn("assistant", [block for block in blocks if block.type not in unsaid])
    uses = [block for block in blocks if block.type == "tool_use"]
    return replace(
        turn,
        thought="\n".join(filter(None, thoughts)) or None,
        calls=tuple(use.call() for use in uses),
        breakpoints=(*turn.breakpoints, *(Breakpoint(len(turn.texts) + 1, use.ttl_s) for use in uses if use.ttl_s)),
    )


def _user_turns(blocks: list[Block]) -> list[Turn]:
    """Templates want results straight after their calls."""
    results = [block.result() for block in blocks if block.type == "tool_result"]
    said = _turn("user", [block for block in blocks if block.type != "tool_result"])
    return [*results, said] if said.texts or said.media or not results else results


def _blocks(content: Content | None) -> list[Block]:
    return [Block("text", content)] if isinstance(content, str) else content or []


def _contents(content: Content | None) -> list[str | Medium]:
    return [each for block in _blocks(content) for each in block.contents() if each]
