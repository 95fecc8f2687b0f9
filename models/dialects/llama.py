"""Llama 3: an answer that is `{"name": …, "parameters": …}`, with or without `<|python_tag|>` before it."""

import re
from collections.abc import Container, Sequence
from typing import Any

from greenroom.messages.structure import Reading
from greenroom.models.dialects import history
from greenroom.models.dialects.envelope import read_envelope, write_envelope
from greenroom.models.dialects.format import CallFormat, Demand, Signature
from greenroom.models.dialects.history import Message
from greenroom.models.dialects.scanner import Parse, Scanner, Sink
from greenroom.models.dialects.transcript import Transcript
from greenroom.models.grammar.builder import Builder, either
from greenroom.models.grammar.schema import nested

TAG = "<|python_tag|>"

_BETWEEN_CALLS = re.compile(r"[\s;]*")
_NO_OBJECT = r"/[\s\x1c-\x1f]*([^{\s\x1c-\x1f](?s:.*))?/"  # Python counts those four as whitespace too.


class Llama(CallFormat):
    name = "llama3_json"
    aliases = ("llama4_json",)
    markers = (TAG,)

    def matches(self, template: str) -> bool:
        return "ipython" in template and '"parameters"' in template

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        return "; ".join(write_envelope(*call, key="parameters") for call in calls)

    def adapt(self, messages: list[Message]) -> list[Message]:
        return history.one_call_a_turn(messages)

    def read(self, scanner: Scanner, out: Transcript, reading: Reading) -> Parse[None]:
        spill = out.content.verbatim if reading.constrained else out.content.write
        spill((yield from scanner.run()))
        if not (yield from scanner.sees(TAG)):
            yield from self._read_calls(scanner, out, spill, only={tool.name for tool in reading.tools})
            if reading.constrained:
                return
        while (yield from scanner.until(self.markers, out.content.write)):
            out.content.markup()
            out.content.write((yield from scanner.run()))
            yield from self._read_calls(scanner, out, out.content.write, only=None)

    def grammar(self, builder: Builder, demand: Demand) -> str:
        call = builder.rule(either(_call(builder, signature) for signature in demand.signatures))
        further = f'";" " "? {call}'
        calls = builder.rule(f"{call} {demand.more(further)}")
        if demand.required:
            return f"({builder.text(TAG)})? {calls}"
        if demand.answer:
            return either([demand.answer, f"{builder.opener(TAG)}? {calls}"])
        return either([builder.terminal(_NO_OBJECT), rf"({builder.until(TAG, _NO_OBJECT)} | /\n\n?/)? {calls}"])

    def _read_calls(self, scanner: Scanner, out: Transcript, spill: Sink, only: Container[str] | None) -> Parse[None]:
        while (yield from read_envelope(scanner, out, spill, self.markers, only)):
            yield from scanner.run(_BETWEEN_CALLS)


def _call(builder: Builder, signature: Signature) -> str:
    """One schema for the whole envelope, so that it can share its first brace with a constrained answer."""
    properties = {"name": {"const": signature.name}, "parameters": nested(signature.schema, "#/properties/parameters")}
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return builder.json(schema, lenient=signature.lenient)
