"""Bounds on a grammar. llguidance recurses on its input, and an overflowed stack would end the process."""

from typing import Any

from greenroom.models.grammar.errors import GrammarError

MAX_CHARACTERS = 1_000_000
MAX_JSON_DEPTH = 100


def check_size(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise GrammarError(f"The grammar is too large: {len(text)} characters, and the most is {MAX_CHARACTERS}.")


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list | tuple)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
        if not level:
            return
    raise GrammarError(f"The constraint is nested too deeply: the most is {MAX_JSON_DEPTH} levels of JSON.")
