"""Bounds on a grammar. llguidance recurses on its input, and an overflowed stack would end the process."""

from collections.abc import Iterable
from typing import Any

from greenroom.models.grammar.errors import GrammarError

MAX_CHARACTERS = 1_000_000
MAX_GRAMMAR_CHARACTERS = 100_000  # Of Lark or GBNF, which is converted in Python.
MAX_REGEX_CHARACTERS = 10_000
MAX_JSON_DEPTH = 100
MAX_PROPERTIES = 5_000
MAX_CHAIN = 1_500  # How deep a walk could go by following every `$ref`, or every rule, once.


def check_size(characters: int, most: int = MAX_CHARACTERS, what: str = "The constraint, with the tools,") -> None:
    if characters > most:
        raise GrammarError(f"{what} is too large: the most is {most} characters.")


def check_chain(depths: Iterable[int], what: str) -> None:
    if sum(depths) > MAX_CHAIN:
        raise GrammarError(f"There are too many {what}: their nesting depths may add up to {MAX_CHAIN}.")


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
