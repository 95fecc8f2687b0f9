"""A client's regex or grammar text, in llguidance's notation."""

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from greenroom.models.grammar.errors import GrammarError
from greenroom.models.grammar.limits import check_size


def to_regex(pattern: str) -> str:
    check_size(pattern)
    try:
        return f"/{regex_to_lark(pattern, 'd')}/"
    except ValueError as error:
        raise GrammarError(f"The regex is invalid: {error}") from error


def to_lark(text: str) -> str:
    check_size(text)
    try:
        return any_to_lark(text)
    except Exception as error:  # The converter raises plain Exceptions.
        raise GrammarError(f"The grammar has no Lark `start` rule, and is not valid GBNF: {error}") from error
