"""DeepSeek: a marked list of marked calls. V3 and R1 put the arguments in a code fence, and V3.1 doesn't."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.messages.structure import Tool
from greenroom.models.dialects import history
from greenroom.models.dialects.arguments import copy_arguments
from greenroom.models.dialects.format import NAME, Demand, MarkedFormat, as_json
from greenroom.models.dialects.history import Message
from greenroom.models.dialects.scanner import Parse, Scanner
from greenroom.models.dialects.transcript import Transcript
from greenroom.models.grammar.builder import NEWLINE, Builder, either


def _marker(*words: str) -> str:
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    return "<" + bar + "\N{LOWER ONE EIGHTH BLOCK}".join(words) + bar + ">"


LIST_BEGIN, LIST_END = _marker("tool", "calls", "begin"), _marker("tool", "calls", "end")
BEGIN, END, SEPARATOR = _marker("tool", "call", "begin"), _marker("tool", "call", "end"), _marker("tool", "sep")

_FENCE = "```"


class _DeepSeek(MarkedFormat):
    """Either form is read. They differ in which one is written and demanded."""

    openers, closers = (LIST_BEGIN, BEGIN), (LIST_END, END, SEPARATOR)
    markers = openers + closers
    between_calls: str

    @abstractmethod
    def around_arguments(self, name: str) -> tuple[str, str]: ...

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        written = (BEGIN + as_json(arguments).join(self.around_arguments(name)) for name, arguments in calls)
        return LIST_BEGIN + self.between_calls.join(written) + LIST_END

    def adapt(self, messages: list[Message]) -> list[Message]:
        """Some of the templates write a call only if the content is null, and they disagree on the arguments' type."""
        return history.calls_as_text(messages, self.write)

    def read_calls(self, scanner: Scanner, out: Transcript, opener: str, tools: Mapping[str, Tool]) -> Parse[None]:
        marker: str | None = opener
        while marker and marker != LIST_END:
            if marker == BEGIN:
                yield from self._read_call(scanner, out)
            out.content.write((yield from scanner.run()))
            marker = yield from scanner.expect(*self.markers)

    def calls(self, builder: Builder, demand: Demand) -> Sequence[str]:
        bodies = []
        for signature in demand.signatures:
            before, after = self.around_arguments(signature.bare_name)
            bodies.append(f"{builder.text(before)} {signature.arguments(builder)} {builder.text(after)}")
        call, begin = builder.rule(either(bodies)), builder.text(BEGIN)
        calls = builder.rule(f"{call} {demand.more(f'{NEWLINE}? {begin} {call}')} {builder.text(LIST_END)}")
        return [f"{begin} {calls}", calls]

    def _read_call(self, scanner: Scanner, out: Transcript) -> Parse[None]:
        name = yield from scanner.run(NAME)
        if not ((yield from scanner.expect(SEPARATOR)) and name):
            out.content.write(name)
            return
        if name == "function":  # V3's word for the call's type. The name follows it.
            name = (yield from scanner.run(NAME)) or name
            if not (yield from scanner.peek()):
                out.content.write(name)
                return
        out.call(name)
        yield from scanner.run()
        if (yield from scanner.expect(_FENCE)):
            yield from scanner.run(NAME)
        yield from scanner.run()
        if not (yield from scanner.ends_within(_FENCE, END)):
            yield from copy_arguments(scanner, out.arguments, (_FENCE, *self.markers))
        yield from scanner.run()
        yield from scanner.expect(_FENCE)


class DeepSeekV3(_DeepSeek):
    name = "deepseek_v3"
    between_calls = "\n"

    def matches(self, template: str) -> bool:
        return BEGIN in template and _FENCE in template

    def around_arguments(self, name: str) -> tuple[str, str]:
        return f"function{SEPARATOR}{name}\n{_FENCE}json\n", f"\n{_FENCE}{END}"


class DeepSeekV31(_DeepSeek):
    name = "deepseek_v31"
    between_calls = ""

    def matches(self, template: str) -> bool:
        return BEGIN in template and _FENCE not in template

    def around_arguments(self, name: str) -> tuple[str, str]:
        return name + SEPARATOR, END
