"""What a tool-call format must provide, and what most of them share."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from greenroom.messages.structure import Reading, Tool
from greenroom.models.dialects.history import Message
from greenroom.models.dialects.scanner import Parse, Scanner
from greenroom.models.dialects.transcript import Transcript
from greenroom.models.grammar.builder import ANY_TEXT, Builder, either
from greenroom.models.grammar.errors import GrammarError

NAME = re.compile(r"[^\s<>\[\]{}`]*")  # Of a tool, in the formats that don't quote it.


class Signature(NamedTuple):
    """A tool as a grammar enforces it."""

    name: str
    schema: dict[str, Any]
    lenient: bool

    @property
    def bare_name(self) -> str:
        if not NAME.fullmatch(self.name):
            raise GrammarError(f"This model can't call a tool with a space or a bracket in its name: {self.name!r}.")
        return self.name

    def arguments(self, builder: Builder) -> str:
        return builder.json(self.schema, lenient=self.lenient)


class Demand(NamedTuple):
    """What a grammar must allow after any reasoning."""

    signatures: Sequence[Signature] = ()
    required: bool = False
    parallel: bool = True
    answer: str | None = None  # The expression for a constrained answer. None is free text.

    def more(self, call: str) -> str:
        return f"({call})*" if self.parallel else ""


class CallFormat(ABC):
    name: str
    aliases: tuple[str, ...] = ()
    markers: tuple[str, ...]  # All that may be a special token.

    @abstractmethod
    def matches(self, template: str) -> bool: ...

    @abstractmethod
    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Names and arguments, as the model would write them."""

    @abstractmethod
    def read(self, scanner: Scanner, out: Transcript, reading: Reading) -> Parse[None]:
        """Reads the answer. Any text that it leaves is content."""

    @abstractmethod
    def grammar(self, builder: Builder, demand: Demand) -> str: ...

    def adapt(self, messages: list[Message]) -> list[Message]:
        """The history as this family's own templates want it."""
        return messages

    def needs(self, tool: Tool) -> Tool:
        """As much of a tool as reading takes."""
        return Tool(tool.name)


class MarkedFormat(CallFormat):
    """The answer is content until a marker opens a call."""

    openers: tuple[str, ...]  # The first is the proper one. Models that skip it begin with one of the others.
    closers: tuple[str, ...] = ()  # Dropped wherever they stray.

    @abstractmethod
    def read_calls(self, scanner: Scanner, out: Transcript, opener: str, tools: Mapping[str, Tool]) -> Parse[None]:
        """Reads what follows an opener."""

    @abstractmethod
    def calls(self, builder: Builder, demand: Demand) -> Sequence[str]:
        """For each opener, the grammar of all that follows it."""

    def read(self, scanner: Scanner, out: Transcript, reading: Reading) -> Parse[None]:
        if reading.constrained and not (yield from scanner.sees(self.openers[0])):
            return
        tools = {tool.name: tool for tool in reading.tools}
        while marker := (yield from scanner.until(self.openers + self.closers, out.content.write)):
            out.content.markup()
            if marker in self.openers:
                yield from self.read_calls(scanner, out, marker, tools)

    def grammar(self, builder: Builder, demand: Demand) -> str:
        calls = self.calls(builder, demand)
        if demand.required:
            return f"{builder.text(self.openers[0])} {calls[0]}"
        if demand.answer:
            return either([demand.answer, f"{builder.opener(self.openers[0])} {calls[0]}"])
        opened = (f"{builder.until(opener)} {rest}" for opener, rest in zip(self.openers, calls, strict=True))
        return either([builder.terminal(ANY_TEXT), *opened])


def as_json(arguments: Any) -> str:
    """Arguments are a string only if the client's were not valid JSON."""
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
