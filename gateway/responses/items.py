"""The items that a conversation is made of, and the turns that they come to."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from greenroom.gateway.errors import ApiError
from greenroom.gateway.media.content import Said, turn_of
from greenroom.gateway.openai.caching import CacheBreakpoint, ttl_of
from greenroom.gateway.openai.conversation import Detail
from greenroom.gateway.responses.tools import custom_arguments, flat_name
from greenroom.messages.media import Medium
from greenroom.messages.prompts import Call, Turn

Id = Annotated[str, Meta(max_length=512)]

_TEXT_PARTS = ("input_text", "output_text", "text", "refusal", "reasoning_text", "summary_text")


class Part(msgspec.Struct, omit_defaults=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    annotations: list[Any] | None = None
    prompt_cache_breakpoint: CacheBreakpoint | None = None
    image_url: str | None = None
    detail: Detail | None = None

    @property
    def is_image(self) -> bool:
        return self.type == "input_image"

    def said(self) -> Said:
        if self.is_image and not self.image_url:
            raise ApiError(
                "A part of type `input_image` needs an `image_url`. There are no files to name by id.", "input"
            )
        content = Medium("image", url=self.image_url or "") if self.is_image else self.words()
        return Said(content, ttl_of(self.prompt_cache_breakpoint))

    def in_full(self, role: str) -> "Part":
        if self.is_image:
            return replace(self, detail=self.detail or "auto")
        if role == "assistant":
            return Part("output_text", self.words(), annotations=[])
        return Part("input_text", self.words(), prompt_cache_breakpoint=self.prompt_cache_breakpoint)

    def words(self) -> str:
        text = self.refusal if self.type == "refusal" else self.text
        if text is None or self.type not in _TEXT_PARTS:
            raise ApiError(f"Only text and images are read, and this `{self.type[:50]}` part has no text.", "input")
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
        return [part.in_full(self.role) for part in given]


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
            media = (*last.media, *(replace(medium, texts=len(last.texts) + medium.texts) for medium in turn.media))
            texts, calls = last.texts + turn.texts, last.calls + turn.calls
            said[-1] = replace(last, texts=texts, thought=thought, calls=calls, media=media)
        else:
            said.append(turn)
    return said


def _goes_on(last: Turn, turn: Turn) -> bool:
    return last.role == turn.role == "assistant" and bool(last.calls or turn.calls or not last.texts)


def _turn(item: Item) -> Turn:
    match item:
        case Message():
            return _said("system" if item.role == "developer" else item.role, item.content)
        case Reasoning():
            return Turn(
                "assistant", thought="\n".join(filter(None, map(Part.words, item.content or item.summary))) or None
            )
        case FunctionOutput():
            return replace(_said("tool", item.output), call_id=item.call_id)
        case FunctionCall() | CustomCall():
            arguments = item.arguments or "{}" if isinstance(item, FunctionCall) else custom_arguments(item.input)
            return Turn("assistant", calls=(Call(item.call_id, flat_name(item.namespace, item.name), arguments),))


def _said(role: str, content: str | list[Part]) -> Turn:
    return turn_of(role, [Said(content)] if isinstance(content, str) else map(Part.said, content))
