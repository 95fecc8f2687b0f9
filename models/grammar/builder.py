"""Writes llguidance's Lark dialect. Every method returns an expression that a rule can hold."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from greenroom.models.grammar.errors import GrammarError
from greenroom.models.grammar.limits import check_size
from greenroom.models.grammar.schema import compilable

ANY_TEXT = "/(?s:.*)/"
NEWLINE = r'"\n"'

# Forcing narrows a mask to the tokenizer's own spelling of fixed text, and would call into Python to learn it.
_OPTIONS = '%llguidance {"no_forcing": true}'


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def either(options: Iterable[str]) -> str:
    return f"({' | '.join(options)})"


def without(texts: Sequence[str]) -> str:
    """A terminal for any text in which none of these occurs."""
    return f"({ANY_TEXT} & ~({ANY_TEXT} {either(map(literal, texts))} {ANY_TEXT}))" if texts else ANY_TEXT


class Builder:
    def __init__(self, added_tokens: Mapping[str, int]) -> None:
        self._added_tokens = added_tokens
        self._names: dict[tuple[str, str], str] = {}
        self._lines: list[str] = []
        self._subgrammars: list[str] = []
        self._characters = 0

    def finish(self, start: str) -> str:
        lark = "\n".join([_OPTIONS, f"start: {start}", *self._lines])
        return f'{{"grammars":[{",".join([self._encoded({"lark_grammar": lark}), *self._subgrammars])}]}}'

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def terminal(self, body: str) -> str:
        """One lexeme. The lexer is greedy and never backs up, so text that could end early must be joined in one."""
        return self._define("TERMINAL", body)

    def lazy(self, body: str) -> str:
        """A lexeme that ends as soon as it can, and then wins over any that could go on."""
        return self._define("lazy", body, "[lazy]")

    def json(self, schema: Any, *, lenient: bool = False) -> str:
        return self._subgrammar(json_schema=compilable(schema, lenient=lenient))

    def lark(self, text: str) -> str:
        return self._subgrammar(lark_grammar=text)

    def text(self, text: str) -> str:
        """Fixed text, with each added token in it as that token, which is how the model learned it."""
        return " ".join(self._token(part) or literal(part) for part in self._split(text)) or '""'

    def opener(self, marker: str) -> str:
        """A marker where other text could stand instead. A reader sees only text, so spelling it out counts too."""
        return self._after("", marker)

    def until(self, marker: str, text: str = ANY_TEXT) -> str:
        """Free text up to and including the first marker, be it a token or spelled out."""
        return self._after(self.terminal(text), marker)

    def text_then(self, text: str, end: str) -> str:
        """A terminal, and fixed text that it might otherwise swallow."""
        first, *rest = self._split(end) or [""]
        if self._token(first):
            return f"{self.terminal(text)} {self.text(end)}"
        return f"{self.terminal(f'{text} {literal(first)}')} {self.text(''.join(rest))}"

    def _after(self, before: str, marker: str) -> str:
        spelled = self.lazy(f"{before} {literal(marker)}")
        first, *rest = self._split(marker)
        if token := self._token(first):
            return self.rule(f"{spelled} | {before} {token} {self.text(''.join(rest))}")
        return self.rule(f"{spelled} | {self.text_then(before, marker)}") if rest else spelled

    def _split(self, text: str) -> list[str]:
        found = [token for token in self._added_tokens if token in text and token.strip()]
        pattern = "|".join(map(re.escape, sorted(found, key=len, reverse=True)))
        return [part for part in (re.split(f"({pattern})", text) if found else [text]) if part]

    def _token(self, text: str) -> str | None:
        return f"<[{self._added_tokens[text]}]>" if text.strip() and text in self._added_tokens else None

    def _define(self, kind: str, body: str, attributes: str = "") -> str:
        if (kind, body) not in self._names:
            self._names[kind, body] = name = f"{kind}_{len(self._names)}"
            self._lines.append(f"{name}{attributes}: {body}")
        return self._names[kind, body]

    def _subgrammar(self, **source: Any) -> str:
        name = f"part_{len(self._subgrammars)}"
        self._subgrammars.append(self._encoded({"name": name, **source}))
        return f"@{name}"

    def _encoded(self, grammar: dict[str, Any]) -> str:
        try:
            text = msgspec.json.encode(grammar).decode()
        except (TypeError, ValueError) as error:
            raise GrammarError(f"The constraint can't be written as JSON: {error}") from error
        self._characters += len(text)
        check_size(self._characters)
        return text
