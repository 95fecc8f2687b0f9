"""Hermes, Qwen 2.5 and Qwen 3: `<tool_call>{"name": …, "arguments": …}</tool_call>`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.messages.structure import Tool
from greenroom.models.dialects.envelope import open_envelope, read_envelope, write_envelope
from greenroom.models.dialects.format import Demand, MarkedFormat
from greenroom.models.dialects.scanner import Parse, Scanner
from greenroom.models.dialects.transcript import Transcript
from greenroom.models.grammar.builder import NEWLINE, Builder, either

OPEN, CLOSE = "<tool_call>", "</tool_call>"

_SURPLUS = re.compile(r"[\s},\]]*")


class Hermes(MarkedFormat):
    name = "hermes"
    openers, closers = (OPEN,), (CLOSE,)
    markers = (OPEN, CLOSE)

    def matches(self, template: str) -> bool:
        return OPEN in template and "<arg_key>" not in template  # GLM puts XML of its own between the same tags.

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        return "\n".join(f"{OPEN}\n{write_envelope(*call)}\n{CLOSE}" for call in calls)

    def read_calls(self, scanner: Scanner, out: Transcript, opener: str, tools: Mapping[str, Tool]) -> Parse[None]:
        out.content.write((yield from scanner.run()))
        if (yield from scanner.accept("[")):  # SmolLM2-1.7B was trained to write a list.
            yield from scanner.run()
        while (yield from read_envelope(scanner, out, out.content.write, self.markers)):
            yield from scanner.run(_SURPLUS)
            if (yield from scanner.expect(CLOSE)):
                return

    def calls(self, builder: Builder, demand: Demand) -> Sequence[str]:
        body = either(open_envelope(builder, signature) for signature in demand.signatures)
        call = builder.rule(f'{NEWLINE}? {body} "}}" {NEWLINE}? {builder.text(CLOSE)}')
        return [f"{call} {demand.more(f'{NEWLINE}? {builder.text(OPEN)} {call}')}"]
