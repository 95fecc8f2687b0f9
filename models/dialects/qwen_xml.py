"""Qwen3-Coder and Qwen 3.5: `<function=name>` and a `<parameter=key>` for each argument, inside `<tool_call>`.

Values are bare text, so it takes the tool's schema to tell the string "1" from the number.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.messages.structure import Tool
from greenroom.models.dialects.arguments import CONSTANTS, copy_value, decoded, quoted
from greenroom.models.dialects.format import NAME, Demand, MarkedFormat, as_json
from greenroom.models.dialects.hermes import CLOSE, OPEN
from greenroom.models.dialects.history import Message
from greenroom.models.dialects.scanner import Parse, Scanner, Sink
from greenroom.models.dialects.transcript import Transcript
from greenroom.models.grammar.builder import NEWLINE, Builder, either, literal
from greenroom.models.grammar.parameters import END_PARAMETER, PARAMETER, UNCLOSED, Shape, kind_of, parameters, shape_of

FUNCTION, END_FUNCTION = "<function=", "</function>"

_AFTER_VALUE = (PARAMETER, END_FUNCTION, CLOSE)
_KEY = re.compile(r"[^>\n]*")
_INITIALS = {"null": "nN", "boolean": "tTfF", "number": "-0123456789", "object": "{", "array": "["}


class QwenXml(MarkedFormat):
    name = "qwen3_coder"
    aliases = ("qwen3_xml",)
    openers, closers = (OPEN, FUNCTION), (CLOSE,)
    markers = (OPEN, CLOSE, FUNCTION, END_FUNCTION, PARAMETER, END_PARAMETER)

    def matches(self, template: str) -> bool:
        return OPEN in template and PARAMETER in template

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        lines = []
        for name, arguments in calls:
            lines += [OPEN, f"{FUNCTION}{name}>"]
            for key, value in _as_mapping(arguments).items():
                lines += [f"{PARAMETER}{key}>", as_json(value), END_PARAMETER]
            lines += [END_FUNCTION, CLOSE]
        return "\n".join(lines)

    def adapt(self, messages: list[Message]) -> list[Message]:
        def adapted(call: Message) -> Message:
            return {**call, "function": {**call["function"], "arguments": _as_mapping(call["function"]["arguments"])}}

        return [
            {**message, "tool_calls": [*map(adapted, message["tool_calls"])]} if "tool_calls" in message else message
            for message in messages
        ]

    def needs(self, tool: Tool) -> Tool:
        return Tool(tool.name, parameters=tool.parameters)

    def read_calls(self, scanner: Scanner, out: Transcript, opener: str, tools: Mapping[str, Tool]) -> Parse[None]:
        if opener == OPEN:
            out.content.write((yield from scanner.run()))
            if not (yield from scanner.expect(FUNCTION)):
                return
        name = yield from scanner.run(NAME)
        if not (name and (opener == OPEN or name in tools) and (yield from scanner.accept(">"))):
            out.content.write(name if opener == OPEN else opener + name)
            return
        out.call(name)
        stray: list[str] = []  # Words between the parameters wait, since no protocol can go back to a call.
        yield from _read_parameters(scanner, out, stray.append, tools.get(name, Tool(name)).parameters or {})
        out.content.write("".join(stray))
        out.content.markup()
        yield from scanner.run()
        yield from scanner.expect(CLOSE)

    def calls(self, builder: Builder, demand: Demand) -> Sequence[str]:
        bodies = (
            f"{literal(each.bare_name + '>')} {NEWLINE} {parameters(builder, each.schema, lenient=each.lenient)}"
            for each in demand.signatures
        )
        function = builder.rule(f"{either(bodies)} {builder.text(END_FUNCTION)} {NEWLINE} {builder.text(CLOSE)}")
        call = builder.rule(f"{NEWLINE} {builder.text(FUNCTION)} {function}")
        more = demand.more(f"{NEWLINE} {builder.text(OPEN)} {call}")
        return [f"{call} {more}", f"{function} {more}"]


def _as_mapping(arguments: Any) -> dict[str, Any]:
    return arguments if isinstance(arguments, dict) else {"arguments": arguments} if arguments else {}


def _read_parameters(scanner: Scanner, out: Transcript, stray: Sink, schema: dict[str, Any]) -> Parse[None]:
    out.arguments("{")
    comma = ""
    while True:
        yield from scanner.run()
        marker = (yield from scanner.expect(*_AFTER_VALUE)) or (yield from scanner.until(_AFTER_VALUE, stray))
        if marker == PARAMETER:
            key = yield from scanner.run(_KEY)
            yield from scanner.accept(">")
            yield from scanner.accept("\n")
            out.arguments(f"{comma}{quoted(key)}: ")
            marker, comma = (yield from _read_value(scanner, out, stray, shape_of(schema, key))), ", "
        if marker != END_PARAMETER:
            out.arguments("}" if marker else "")
            return


def _read_value(scanner: Scanner, out: Transcript, stray: Sink, shape: Shape) -> Parse[str | None]:
    """Streams a value whose first character settles its type, and holds any other until its end."""
    initial = yield from scanner.peek()
    others = {kind for kind in shape.kinds - {"string"} if initial in _INITIALS[kind]}
    if "string" not in shape.kinds and others & {"object", "array"}:
        yield from copy_value(scanner, out.arguments, (END_PARAMETER, *_AFTER_VALUE))
        return (yield from _read_text(scanner, stray))
    if "string" in shape.kinds and not others and (shape.is_bare or initial != '"'):
        out.arguments('"')
        marker = yield from _read_text(scanner, lambda text: out.arguments(quoted(text)[1:-1]))
        out.arguments('"' if marker else "")
        return marker
    parts: list[str] = []
    marker = yield from _read_text(scanner, parts.append)
    text = "".join(parts)
    spelled = CONSTANTS.get(text.strip(), text.strip())
    value = decoded(spelled)
    is_json = value is not ... and ("string" not in shape.kinds or kind_of(value) in shape.kinds)
    out.arguments(spelled if is_json else quoted(text))
    return marker


def _read_text(scanner: Scanner, sink: Sink) -> Parse[str | None]:
    """A closing tag ends a value only if markup follows it, so a value can speak of these tags.

    Returns END_PARAMETER, or CLOSE if the model went straight on to end the call, or None if the answer ended.
    """
    ends = ("\n" + END_PARAMETER, END_PARAMETER, UNCLOSED)
    marker = yield from scanner.until(ends, sink)
    while marker:
        space = yield from scanner.run()
        followers = (OPEN,) if marker == UNCLOSED else _AFTER_VALUE
        if (yield from scanner.sees(*followers)) or (yield from scanner.ends_within(*followers)):
            return CLOSE if marker == UNCLOSED else END_PARAMETER
        if space.endswith("\n") and (yield from scanner.accept(END_PARAMETER)):
            sink(marker + space[:-1])
            marker = ends[0]
        else:
            sink(marker + space)
            marker = yield from scanner.until(ends, sink)
    return None
