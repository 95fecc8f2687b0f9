"""Mistral: `[TOOL_CALLS]` and a JSON list of calls, or in newer models `[TOOL_CALLS]name[ARGS]{…}` for each call."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.messages.structure import Tool
from greenroom.models.dialects import history
from greenroom.models.dialects.arguments import GAP, copy_arguments
from greenroom.models.dialects.envelope import open_envelope, read_envelope, write_envelope
from greenroom.models.dialects.format import NAME, Demand, MarkedFormat, as_json
from greenroom.models.dialects.history import Message
from greenroom.models.dialects.scanner import Parse, Scanner
from greenroom.models.dialects.transcript import Transcript
from greenroom.models.grammar.builder import Builder, either, literal

CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"

_ID = "[A-Za-z0-9]{9}"


class _Mistral(MarkedFormat):
    """Either form is read. They differ in which one a grammar demands."""

    openers = (CALLS,)
    markers = (CALLS, CALL_ID, ARGS)

    def adapt(self, messages: list[Message]) -> list[Message]:
        return [_with_short_ids(message) for message in history.one_system_message(messages)]

    def read_calls(self, scanner: Scanner, out: Transcript, opener: str, tools: Mapping[str, Tool]) -> Parse[None]:
        out.content.write((yield from scanner.run()))
        if (yield from scanner.peek()) in ("[", "{"):
            yield from scanner.accept("[")
            yield from scanner.run()
            while (yield from read_envelope(scanner, out, out.content.write, self.openers)):
                yield from scanner.run(GAP)
            yield from scanner.accept("]")
            return
        name = yield from scanner.run(NAME)
        if (yield from scanner.expect(CALL_ID)):
            yield from scanner.run(NAME)
        if name and ((yield from scanner.expect(ARGS)) or (yield from scanner.sees("{"))):
            out.call(name)
            yield from copy_arguments(scanner, out.arguments, self.openers)
        else:
            out.content.write(name)


class MistralList(_Mistral):
    name = "mistral"

    def matches(self, template: str) -> bool:
        return CALLS in template and ARGS not in template

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        return f"{CALLS}[{', '.join(write_envelope(*call) for call in calls)}]"

    def calls(self, builder: Builder, demand: Demand) -> Sequence[str]:
        body = either(open_envelope(builder, signature) for signature in demand.signatures)
        call = builder.rule(f'{body} /, ?"id": ?"{_ID}"/? "}}"')
        further = f'"," " "? {call}'
        return [f'" "? "[" {call} {demand.more(further)} "]"']


class MistralArgs(_Mistral):
    name = "mistral_args"
    aliases = ("mistral",)

    def matches(self, template: str) -> bool:
        return CALLS in template and ARGS in template

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        return "".join(f"{CALLS}{name}{ARGS}{as_json(arguments)}" for name, arguments in calls)

    def calls(self, builder: Builder, demand: Demand) -> Sequence[str]:
        middle = builder.rule(f"({builder.text(CALL_ID)} /{_ID}/)? {builder.text(ARGS)}")
        bodies = (f"{literal(each.bare_name)} {middle} {each.arguments(builder)}" for each in demand.signatures)
        call = builder.rule(either(bodies))
        return [f"{call} {demand.more(f'{builder.text(CALLS)} {call}')}"]


def _with_short_ids(message: Message) -> Message:
    if message["role"] == "tool":
        return {**message, "tool_call_id": _short(message.get("tool_call_id"))}
    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": _short(call.get("id"))} for call in message["tool_calls"]]}
    return message


def _short(call_id: str | None) -> str:
    """The templates refuse any id but nine letters and digits."""
    call_id = call_id or ""
    return call_id if re.fullmatch(_ID, call_id) else hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
