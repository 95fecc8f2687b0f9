"""Reasoning formats. Each decides where the answer begins, and hands over to the call format there."""

from abc import ABC, abstractmethod
from typing import Literal

from greenroom.messages.structure import Reading
from greenroom.models.dialects.format import CallFormat, Demand
from greenroom.models.dialects.scanner import Parse, Scanner
from greenroom.models.dialects.transcript import Transcript
from greenroom.models.grammar.builder import ANY_TEXT, Builder, either, literal

Beginning = Literal["turn", "thought", "answer"]


class ReasoningFormat(ABC):
    name: str
    aliases: tuple[str, ...] = ()
    markers: tuple[str, ...]
    closer: str
    reads_calls = False

    @abstractmethod
    def matches(self, template_and_tokens: str) -> bool: ...

    @abstractmethod
    def beginning(self, prompt: str) -> Beginning: ...

    @abstractmethod
    def read(self, scanner: Scanner, out: Transcript, reading: Reading) -> Parse[None]:
        """Reads the reasoning, and stops where the answer begins."""

    @abstractmethod
    def grammar(self, builder: Builder, begins: Beginning, calls: CallFormat, demand: Demand) -> str:
        """The grammar of the whole turn."""


class Block(ReasoningFormat):
    """One block between two markers, at the very start of the turn."""

    def __init__(self, name: str, aliases: tuple[str, ...], opener: str, closer: str, gap: str) -> None:
        self.name, self.aliases, self.markers = name, aliases, (opener, closer)
        self._opener, self.closer = opener, closer
        self._gap = gap  # A grammar demands it before the answer, so the reader knows which whitespace is content.

    def matches(self, template_and_tokens: str) -> bool:
        return any(marker in template_and_tokens for marker in self.markers)

    def beginning(self, prompt: str) -> Beginning:
        tail = prompt.rstrip()
        return "thought" if tail.endswith(self._opener) else "answer" if tail.endswith(self.closer) else "turn"

    def read(self, scanner: Scanner, out: Transcript, reading: Reading) -> Parse[None]:
        if reading.begins == "answer":
            return
        space = "" if reading.constrained else (yield from scanner.run())
        if not (yield from scanner.accept(self._opener)) and reading.begins == "turn":
            out.content.write(space)
            return
        out.thought.markup()
        if (yield from scanner.until((self.closer,), out.thought.write)):
            out.thought.markup()
        out.content.markup()
        if reading.constrained and self._gap:
            yield from scanner.expect(self._gap)

    def grammar(self, builder: Builder, begins: Beginning, calls: CallFormat, demand: Demand) -> str:
        answer = builder.rule(answer_grammar(builder, calls, demand))
        if begins == "answer":
            return answer
        is_free = not (demand.required or demand.answer)
        thought = f"{builder.until(self.closer)} {'' if is_free else literal(self._gap)} {answer}"
        return thought if begins == "thought" else either([answer, f"{builder.opener(self._opener)} {thought}"])


def answer_grammar(builder: Builder, calls: CallFormat, demand: Demand) -> str:
    return calls.grammar(builder, demand) if demand.signatures else demand.answer or builder.terminal(ANY_TEXT)
