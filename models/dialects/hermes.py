"""Hermes, Qwen 2.5 and Qwen 3: `<tool_call>{"name": …, "arguments": …}</tool_call>`."""

from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.messages.structure import Tool
from greenroom.models.dialects.arguments import quoted, read_envelope
from greenroom.models.dialects.format import CallFormat, Demand, Signature, as_json, repeated
from greenroom.models.dialects.scanner import Parse, Scanner
from greenroom.models.dialects.transcript import Transcript
from greenroom.models.grammar.builder import Builder, either, literal

OPEN, CLOSE = "<tool_call>", "</tool_call>"


class Hermes(CallFormat):
    name = "hermes"
    openers = (OPEN,)
    markers = (OPEN, CLOSE)

    def matches(self, template: str) -> bool:
        return OPEN in template and "<arg_key>" not in template  # GLM puts XML of its own between the same tags.

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        return "\n".join(f"{OPEN}\n{envelope(*call)}\n{CLOSE}" for call in calls)

    def read_calls(self, scanner: Scanner, out: Transcript, opener: str, tools: Mapping[str, Tool]) -> Parse[None]:
        out.content.write((yield from scanner.run()))
        while (yield from read_envelope(scanner, out, self.markers)):
            space = yield from scanner.run()
            while (yield from scanner.accept("}")):
                space = yield from scanner.run()
            if not (yield from scanner.expect(CLOSE)):
                out.content.write(space)
            else:
                return

    def calls(self, builder: Builder, demand: Demand) -> str:
        body = either(f'{open_envelope(builder, signature)} "}}"' for signature in demand.signatures)
        call = builder.rule(f'"\\n"? {body} "\\n"? {builder.text(CLOSE)}')
        return repeated(call, f'"\\n"? {builder.text(OPEN)} {call}', demand)


def envelope(name: str, arguments: Any, key: str = "arguments") -> str:
    return f'{{"name": {quoted(name)}, "{key}": {as_json(arguments)}}}'


def open_envelope(builder: Builder, signature: Signature) -> str:
    """The grammar of an envelope, but for its closing brace."""
    head = builder.terminal(f'"{{\\"name\\":" " "? {literal(quoted(signature.name))} "," " "? "\\"arguments\\":" " "?')
    return f"{head} {builder.json(signature.schema, lenient=signature.lenient)}"
