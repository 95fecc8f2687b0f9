"""The items that a conversation is made of, and the turns that they come to."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from greenroom.gateway.errors import ApiError
from greenroom.gateway.openai.caching import CacheBreakpoint, breakpoints
from greenroom.gateway.responses.tools import custom_arguments, flat_name
from greenroom.messages.prompts import Breakpoint, Call, Turn

Id = Annotated[str, Meta(max_length=512)]

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class Part(msgspec.Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    annotations: list[Any] | None = None
    prompt_cache_breakpoint: CacheBreakpoint | None = None

    def words(self) -> str:
        text = self.refusal if self.type == "refusal" else self.text
        if text is None or self.type not in _TEXT_PARTS:
            raise ApiError(f"This model reads only text, and a part of type `{self.type[:50]}` has none.", "input")
        return text


class _Item(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: Id | None = None
    status: str | None = None


class Message(_Item, tag="message"):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[Part]

    def parts(self) -> list[Part]:
        """In the full form, which a client may have shortened."""
        given = [Part("text", self.content)] if isinstance(self.content, str) else self.content
        if self.role == "assistant":
            return [Part("output_text", part.words(), annotations=[]) for part in given]
        return [Part("input_text", part.words(), None, None, part.prompt_cache_breakpoint) for part in given]


class Reasoning(_Item, tag="reasoning", omit_defaults=False):
    summary: list[Part] = []
    content: list[Part] | None = None


class FunctionCall(_Item, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCall(_Item, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class FunctionOutput(_Item, tag="function_call_output"):
    output: str | list[Part]
    call_id: str | None = None


class CustomOutput(FunctionOutput, tag="custom_tool_call_output"):
    pass


class Reference(msgspec.Struct, tag="item_reference"):
    id: Id


Item = Message | Reasoning | FunctionCall | CustomCall | FunctionOutput | CustomOutput


def typed(given: object) -> object:
    """A request's `input` with what it may leave out: a string is a user's message, and two kinds need no `type`."""
    if isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list):
        return given
    return [
        item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}
        if isinstance(item, dict) and item.get("type") is None
        else item
        for item in given
    ]


def completed(item: Item, spare_id: str) -> Item:
    """An input item as it is stored and listed."""
    item = replace(item, id=item.id or spare_id, status=item.status or "completed")
    return replace(item, content=item.parts()) if isinstance(item, Message) else item


def turns(items: Iterable[Item]) -> list[Turn]:
    """An assistant's reasoning, text and calls are items apart, but one turn to a template."""
    said: list[Turn] = []
    for turn in map(_turn, items):
        if said and _goes_on(last := said[-1], turn):
            thought = "\n".join(filter(None, (last.thought, turn.thought))) or None
            said[-1] = replace(last, texts=last.texts + turn.texts, thought=thought, calls=last.calls + turn.calls)
        else:
            said.append(turn)
    return said


def _goes_on(last: Turn, turn: Turn) -> bool:
    return last.role == turn.role == "assistant" and bool(last.calls or turn.calls or not last.texts)


def _turn(item: Item) -> Turn:
    match item:
        case Message():
            role = "system" if item.role == "developer" else item.role
            return Turn(role, _texts(item.content), breakpoints=_breakpoints(item.content))
        case Reasoning():
            return Turn("assistant", thought="\n".join(_texts(item.content or item.summary)) or None)
        case FunctionOutput():
            return Turn("tool", _texts(item.output), call_id=item.call_id, breakpoints=_breakpoints(item.output))
        case FunctionCall() | CustomCall():
            arguments = item.arguments or "{}" if isinstance(item, FunctionCall) else custom_arguments(item.input)
            return Turn("assistant", calls=(Call(item.call_id, flat_name(item.namespace, item.name), arguments),))


def _breakpoints(content: str | list[Part]) -> tuple[Breakpoint, ...]:
    parts = [] if isinstance(content, str) else content
    return breakpoints((part.words(), part.prompt_cache_breakpoint) for part in parts)


def _texts(content: str | list[Part]) -> tuple[str, ...]:
    return tuple(filter(None, [content] if isinstance(content, str) else map(Part.words, content)))
