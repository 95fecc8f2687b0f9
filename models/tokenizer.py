"""Text and conversations to token ids, exactly as transformers makes them."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Protocol

import msgspec
from jinja2 import TemplateSyntaxError

from greenroom.messages.base import UNREADABLE
from greenroom.messages.media import MediaKind
from greenroom.messages.prompts import Call, Chat, Turn, media_of
from greenroom.models.dialects import Dialect
from greenroom.models.dialects.history import Message, parts
from greenroom.models.errors import ModelError
from greenroom.models.generation import read_processor_template

# transformers' `strftime_now` reads the clock, and a template can't be handed a function. This macro shadows it.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% set out = namespace(text=format) %}"
    "{% for code, value in request_time.items() %}{% set out.text = out.text.replace(code, value) %}{% endfor %}"
    "{{ out.text }}{% endmacro %}"
)
_TIME_CODES = [f"%{letter}" for letter in "aAbBcdDeFHIjmMpSTuwxXyYzZ"] + ["%-d", "%-m", "%-H", "%-I"]


class ChatError(Exception):
    """The model's chat template can't render this conversation."""


class MediaRenderer(Protocol):
    def render_media(self, chat: Chat, now_s: int, marks: Mapping[MediaKind, str]) -> str:
        """The prompt, with its kind's mark in the place of each medium."""

    def media_order(self, chat: Chat) -> list[int]:
        """Indexes into `media_of` the chat, in the order of their marks. A dialect may move messages."""


class TextEncoder:
    def __init__(
        self,
        folder: Path,
        chat_template: str | None = None,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
        trust_code: bool = False,
    ) -> None:
        self._tokenizer = _load(folder, trust_code)
        self._tokenizer.chat_template = (
            chat_template or self._tokenizer.chat_template or read_processor_template(folder)
        )
        self.backend = self._tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.eos_id: int | None = self._tokenizer.eos_token_id
        self.gives_token_types = "token_type_ids" in self._tokenizer.model_input_names
        self.truncation_side: str = self._tokenizer.truncation_side
        self.longest_token_characters = max(map(len, self.backend.get_vocab()))
        self._reserved = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        try:
            self._takes_strings = self._shows_string_content()
        except TemplateSyntaxError as error:
            raise ModelError(f"the chat template is broken at line {error.lineno}: {error.message}") from error
        self.dialect = Dialect.detect(
            self._tokenizer.get_chat_template(tools=[]) if self._tokenizer.chat_template else "",
            self._tokenizer.get_added_vocab(),
            tool_parser=tool_parser,
            reasoning_parser=reasoning_parser,
        )

    def encode(self, text: str, *, add_special_tokens: bool) -> Sequence[int]:
        # This one leaves out the offsets, which would take half of the time.
        ids: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.backend.decode(list(ids), skip_special_tokens=False)
        return text

    def render(self, chat: Chat, now_s: int) -> str:
        return self._render(chat, *self._prepare(chat), now_s)

    def render_media(self, chat: Chat, now_s: int, marks: Mapping[MediaKind, str]) -> str:
        messages, tools = self._prepare(chat)
        kinds = [medium.kind for medium in media_of(chat)]

        def shows_all(text: str) -> bool:
            return all(text.count(mark) == kinds.count(kind) for kind, mark in marks.items())

        with suppress(ChatError):
            if shows_all(text := self._render(chat, messages, tools, now_s)):
                return text
        # The template takes only text, at least from some of these roles.
        if shows_all(text := self._render(chat, [_marked(message, marks) for message in messages], tools, now_s)):
            return text
        raise ChatError("The chat template doesn't show each of these images and videos once.")

    def media_order(self, chat: Chat) -> list[int]:
        return [part["number"] for message in self._prepare(chat)[0] for part in message["content"] if "number" in part]

    def _prepare(self, chat: Chat) -> tuple[list[Message], list[Message] | None]:
        numbers = count()
        return self.dialect.prepare([_message(turn, numbers) for turn in chat.turns], chat.toolset)

    def _render(self, chat: Chat, messages: list[Message], tools: list[Message] | None, now_s: int) -> str:
        """A template that prints the date gets the request's, so that the prompt is the same on every attempt."""
        if not self._tokenizer.chat_template:
            raise ChatError("This model has no chat template, so it takes a `prompt` of text and no messages.")
        arguments = chat.template_arguments or {}
        if clash := self._reserved.intersection(arguments):
            raise ChatError(f"chat_template_kwargs may not set {', '.join(sorted(clash))}.")
        now = datetime.fromtimestamp(now_s, UTC)
        try:
            return self._apply(
                [self._in_template_form(message) for message in messages],
                tools=tools,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **{**arguments, "request_time": {code: now.strftime(code) for code in _TIME_CODES}},
            )
        except Exception as error:  # A template is a program, and the client wrote its input.
            raise ChatError(f"The chat template refused these messages: {error}") from error

    def _apply(self, messages: list[dict[str, Any]], **arguments: Any) -> str:
        template = self._tokenizer.get_chat_template(tools=arguments.get("tools"))
        if "strftime_now" in template:
            template = _FIXED_CLOCK + template
        return str(self._tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **arguments))

    def _in_template_form(self, message: dict[str, Any]) -> dict[str, Any]:
        if not self._takes_strings or any(part["type"] != "text" for part in message["content"]):
            return message
        return {**message, "content": "\n".join(part["text"] for part in message["content"])}

    def _shows_string_content(self) -> bool:
        """Templates differ in whether `content` is a string or a list of parts. Trying also compiles the template."""
        try:
            return "a probe" in self._apply([{"role": "user", "content": "a probe"}], request_time={})
        except TemplateSyntaxError:
            raise
        except Exception:
            return False


load_text_encoder = cache(TextEncoder)


def _marked(message: Message, marks: Mapping[MediaKind, str]) -> Message:
    if all(part["type"] == "text" for part in message["content"]):
        return message
    return {**message, "content": parts("\n".join(marks.get(x["type"]) or x["text"] for x in message["content"]))}


def _message(turn: Turn, media_numbers: Iterator[int]) -> Message:
    optional = {
        "name": turn.name,
        "reasoning_content": turn.thought,
        "tool_calls": [_tool_call(call) for call in turn.calls],
        "tool_call_id": turn.call_id,
    }
    content: list[Message] = [{"type": "text", "text": text} for text in turn.texts]
    for earlier, medium in enumerate(turn.media):
        content.insert(medium.texts + earlier, {"type": medium.kind, "number": next(media_numbers)})
    return {"role": turn.role, "content": content, **{name: value for name, value in optional.items() if value}}


def _tool_call(call: Call) -> dict[str, Any]:
    try:
        arguments = msgspec.json.decode(call.arguments or "{}")
    except UNREADABLE:
        arguments = None
    function = {"name": call.name, "arguments": arguments if isinstance(arguments, dict) else call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _load(folder: Path, trust_code: bool) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=trust_code)
    except Exception as error:
        if not trust_code and "trust_remote_code" in str(error):
            raise ModelError(f"the tokenizer in {folder} is code, which runs only with --trust-remote-code") from error
        cause = " ".join(str(error).split())[:200]
        raise ModelError(f"can't load the tokenizer in {folder}: {type(error).__name__}: {cause}") from error
    if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(f"there is no usable tokenizer in {folder}: it needs a tokenizer.json")
    return tokenizer
