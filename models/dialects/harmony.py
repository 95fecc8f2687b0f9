"""gpt-oss: a turn is a series of messages, and each one's header names its channel and perhaps a tool."""

import re
from collections.abc import Sequence
from typing import Any

from greenroom.messages.structure import Reading
from greenroom.models.dialects import history
from greenroom.models.dialects.arguments import copy_arguments
from greenroom.models.dialects.format import CallFormat, Demand, as_json
from greenroom.models.dialects.history import Message
from greenroom.models.dialects.reasoning import Beginning, ReasoningFormat
from greenroom.models.dialects.scanner import Parse, Scanner
from greenroom.models.dialects.transcript import Transcript
from greenroom.models.grammar.builder import Builder, either, literal, without

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, CALL, RETURN = "<|end|>", "<|call|>", "<|return|>"

_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_HEADER_WORDS = re.compile(r"<\|\w+\|>[a-z]*|\bto=[^\s<]*|<\|?\w*\|?$")


class HarmonyCalls(CallFormat):
    name = "openai"
    markers = _MARKERS

    def matches(self, template: str) -> bool:
        return CHANNEL in template

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        written = (f"{CHANNEL}commentary to=functions.{name}{MESSAGE}{as_json(args)}{CALL}" for name, args in calls)
        return f"{START}assistant".join(written)

    def adapt(self, messages: list[Message]) -> list[Message]:
        return [*map(_with_thinking, history.one_call_a_turn(history.one_system_message(messages)))]

    def read(self, scanner: Scanner, out: Transcript, reading: Reading) -> Parse[None]:
        header = {"turn": None, "thought": f"{CHANNEL}analysis", "answer": ""}[reading.begins]
        while (yield from scanner.peek()):
            if header is None:
                header = yield from _read_header(scanner, out)
            recipient = _RECIPIENT.search(header)
            prose = out.thought if f"{CHANNEL}analysis" in header and not recipient else out.content
            if recipient and reading.calls:
                out.call(recipient[1])
                yield from copy_arguments(scanner, out.arguments, _MARKERS)
            elif prose is out.content and reading.constrained:
                return
            if (yield from scanner.up_to(_MARKERS, prose.write)):
                prose.paragraph()
                yield from scanner.accept(END, CALL, RETURN, MESSAGE, CONSTRAIN)
            header = None

    def grammar(self, builder: Builder, demand: Demand) -> str:
        options = []
        if not demand.required:
            options.append(f"{_header(builder, 'final')} {demand.answer or _prose(builder)}")
        if demand.signatures:
            preamble = "" if demand.required or demand.answer else f"{_message(builder, 'commentary')}?"
            options.append(f"{preamble} {_call(builder, demand)}")
        return either(options)


class HarmonyChannels(ReasoningFormat):
    """Reasoning and calls are told apart by the same headers, so one reader takes the whole turn."""

    name = "openai_gptoss"
    markers = _MARKERS
    closer = END
    reads_calls = True

    def matches(self, template_and_tokens: str) -> bool:
        return CHANNEL in template_and_tokens and MESSAGE in template_and_tokens

    def beginning(self, prompt: str) -> Beginning:
        header, opened, body = prompt.rpartition(START)[2].partition(MESSAGE)
        if not opened or any(marker in body for marker in _MARKERS):
            return "turn"
        return "thought" if f"{CHANNEL}analysis" in header else "answer"

    def read(self, scanner: Scanner, out: Transcript, reading: Reading) -> Parse[None]:
        return HarmonyCalls().read(scanner, out, reading)

    def grammar(self, builder: Builder, begins: Beginning, calls: CallFormat, demand: Demand) -> str:
        if begins == "answer" and demand.required:
            return f"{builder.text(f'{END}{START}assistant')} {_call(builder, demand)}"
        if begins == "answer":
            return demand.answer or _prose(builder)
        thought = _body(builder) if begins == "thought" else f"{_message(builder, 'analysis')}?"
        return f"{thought} {HarmonyCalls().grammar(builder, demand)}"


def _with_thinking(message: Message) -> Message:
    thinking = message.get("reasoning_content")
    if not thinking:
        return message
    if "tool_calls" in message and (text := history.text_of(message)):  # The template takes only one of the two.
        return {**message, "thinking": f"{thinking}\n\n{text}", "content": []}
    return {**message, "thinking": thinking}


def _read_header(scanner: Scanner, out: Transcript) -> Parse[str]:
    """Text with no header is content, and so are the words of a header that leads to no message."""
    out.content.write((yield from scanner.run()))
    if not (yield from scanner.sees(START, CHANNEL, "to=")):
        return ""
    out.content.markup()
    parts: list[str] = []
    if (yield from scanner.until((MESSAGE, END, CALL, RETURN), parts.append)) == MESSAGE:
        return "".join(parts)
    out.content.write(_HEADER_WORDS.sub("", "".join(parts)))
    out.content.markup()
    return ""


def _prose(builder: Builder) -> str:
    return builder.terminal(without(_MARKERS))


def _header(builder: Builder, channel: str) -> str:
    return f"{builder.text(CHANNEL)} {literal(channel)} {builder.text(MESSAGE)}"


def _body(builder: Builder) -> str:
    """A message's text, and the start of the next message."""
    return f"{builder.until(END, without(_MARKERS))} {builder.text(START + 'assistant')}"


def _message(builder: Builder, channel: str) -> str:
    return builder.rule(f"{_header(builder, channel)} {_body(builder)}")


def _call(builder: Builder, demand: Demand) -> str:
    """The recipient comes after the channel when the model writes it, and before it in the template's history."""
    channel = f'{builder.text(CHANNEL)} "commentary"'
    content_type = builder.rule(f'(" "? {builder.text(CONSTRAIN)} "json" | " json")? {builder.text(MESSAGE)}')
    calls = []
    for signature in demand.signatures:
        recipient = literal(f" to=functions.{signature.bare_name}")
        calls.append(f"({channel} {recipient} | {recipient} {channel}) {content_type} {signature.arguments(builder)}")
    return f"{either(calls)} ({builder.text(CALL)})?"
