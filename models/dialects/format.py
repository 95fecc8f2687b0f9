"""What a tool-call format must provide, and what most of them share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from greenroom.messages.structure import Tool
from greenroom.models.dialects.history import Message
from greenroom.models.dialects.scanner import Parse, Scanner
from greenroom.models.dialects.transcript import Transcript
from greenroom.models.grammar.builder import ANY_TEXT, Builder, either


class Signature(NamedTuple):
    """A tool as a grammar enforces it."""

    name: str
    schema: dict[str, Any]
    lenient: bool


class Demand(NamedTuple):
    """What a grammar must allow after any reasoning."""

    signatures: Sequence[Signature] = ()
    required: bool = False
    parallel: bool = True
    answer: str | None = None  # The expression for a constrained answer. None is free text.


class CallFormat(ABC):
    name: str
    aliases: tuple[str, ...] = ()
    openers: tuple[str, ...]  # Each begins one or more calls.
    markers: tuple[str, ...]  # All that may be a special token. None of them is ever content.

    @abstractmethod
    def matches(self, template: str) -> bool: ...

    @abstractmethod
    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Names and arguments, as the model would write them."""

    @abstractmethod
    def read_calls(self, scanner: Scanner, out: Transcript, opener: str, tools: Mapping[str, Tool]) -> Parse[None]:
        """Reads what follows an opener."""

    @abstractmethod
    def calls(self, builder: Builder, demand: Demand) -> str:
        """The grammar of what follows the first opener, to the end of the answer."""

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The history as this family's own templates want it."""
        return messages

    def needs(self, tool: Tool) -> Tool:
        """As much of a tool as reading takes."""
        return Tool(tool.name)

    def read(self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool]) -> Parse[None]:
        while marker := (yield from scanner.until(self.markers, out.content.write)):
            out.content.markup()
            if marker in self.openers:
                yield from self.read_calls(scanner, out, marker, tools)

    def read_constrained(self, scanner: Scanner, out: Transcript, tools: Mapping[str, Tool]) -> Parse[None]:
        if (yield from scanner.sees(self.openers[0])):
            yield from self.read(scanner, out, tools)
        yield from scanner.rest(out.content.verbatim)

    def grammar(self, builder: Builder, demand: Demand) -> str:
        opener, calls = self.openers[0], builder.rule(self.calls(builder, demand))
        if demand.required:
            return f"{builder.text(opener)} {calls}"
        if demand.answer:
            return either([demand.answer, f"{builder.opener(opener)} {calls}"])
        return either([builder.terminal(ANY_TEXT), f"{builder.until(opener)} {calls}"])


def repeated(first: str, further: str, demand: Demand) -> str:
    return f"{first} ({further})*" if demand.parallel else first


def as_json(arguments: Any) -> str:
    """Arguments are a string only if the client's were not valid JSON."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
