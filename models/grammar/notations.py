"""A client's JSON text, regex or grammar, in the form that llguidance takes."""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark

from greenroom.models.grammar.errors import GrammarError
from greenroom.models.grammar.limits import MAX_GRAMMAR_CHARACTERS, MAX_REGEX_CHARACTERS, check_chain, check_size
from greenroom.models.grammar.schema import compilable

# Closing quotes are optional, so that a text full of unclosed ones is still scanned once.
_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_GBNF_RULE = re.compile(r"(?m)^[ \t]*+[\w-]++\s*+::=")
_GBNF_TOKEN = re.compile(rf"{_STRING}|\[(?:[^\]\\\n]|\\.)*+\]?|#.*|[\w-]+|::=|(?s:.)")
_LARK_TOKEN = re.compile(
    rf"{_STRING}|'(?:[^'\\\n]|\\.)*+'?|(?:#|//).*|/(?:[^/\\\n]|\\.)*+/?|<[^<>\s]++>|%json\s*|::|[\w-]+|(?s:.)"
)
_LARK_RULE = re.compile(r"(?m)^[ \t]*+[?!]?([\w-]++)(?:\[[^\]\n]*+\])?[ \t]*+:")


def decoded(spec: Any, what: str) -> Any:
    if not isinstance(spec, str):
        return spec
    check_size(len(spec))
    try:
        return msgspec.json.decode(spec)
    except (ValueError, RecursionError) as error:
        raise GrammarError(f"The {what} is not valid JSON: {error}") from error


def to_regex(pattern: str) -> str:
    check_size(len(pattern), MAX_REGEX_CHARACTERS, "The regex")
    if (len(pattern) - len(pattern.rstrip("\\"))) % 2:
        raise GrammarError("The regex is invalid: it ends with a lone backslash.")
    try:
        return f"/{regex_to_lark(pattern, 'd') or '(?:)'}/"
    except ValueError as error:
        raise GrammarError(f"The regex is invalid: {error}") from error


def to_lark(text: str) -> str:
    check_size(len(text), MAX_GRAMMAR_CHARACTERS, "The grammar")
    return _from_gbnf(text) if _GBNF_RULE.search(text) else _from_lark(text)


def _from_gbnf(text: str) -> str:
    tokens = _GBNF_TOKEN.findall(text)
    _check_rules(tokens, "::=")
    # The converter makes one lexeme of each rule that isn't recursive, which is exact, but never of the root.
    renamed = "".join(f"the-{token}" if token in ("root", "start") else token for token in tokens)
    try:
        return gbnf_to_lark(f"{renamed}\nroot ::= the-root\n")
    except Exception as error:  # It raises plain Exceptions.
        cause = re.sub(r"\bthe-(root|start)\b", r"\1", str(error))
        raise GrammarError(f"The grammar is not valid GBNF: {cause[:500]}") from error


def _from_lark(text: str) -> str:
    """As in vLLM, strings may have single quotes, and with no `start` the first rule is the start."""
    rules = _LARK_RULE.findall(text)
    if not rules:
        raise GrammarError("The grammar has no rules: write `start: …` in Lark, or `root ::= …` in GBNF.")
    tokens = list(_lark_tokens(text))
    _check_rules(tokens, ":")
    return "".join(tokens) + ("" if "start" in rules else f"\nstart: {rules[0]}\n")


def _lark_tokens(text: str) -> Iterator[str]:
    at = 0
    while match := _LARK_TOKEN.match(text, at):
        token, at = match[0], match.end()
        if token.startswith("%json"):
            try:
                schema, at = json.JSONDecoder().raw_decode(text, at)
            except (ValueError, RecursionError) as error:
                raise GrammarError(f"What follows %json in the grammar is not valid JSON: {error}") from error
            token += json.dumps(compilable(schema))
        elif token.startswith("/"):
            check_size(len(token), MAX_REGEX_CHARACTERS, "A regex")
        yield _double_quoted(token[1:-1]) if len(token) > 1 and token[0] == token[-1] == "'" else token


def _check_rules(tokens: list[str], defines: str) -> None:
    depths, depth = [0], 0
    for token in tokens:
        if token == defines:
            depths.append(1)
        depth = max(0, depth + (token in ("(", "[")) - (token in (")", "]")))
        depths[-1] = max(depths[-1], 1 + depth)
    check_chain(depths, "rules")


def _double_quoted(text: str) -> str:
    return '"' + re.sub(r'\\.|"', lambda match: {"\\'": "'", '"': '\\"'}.get(match[0], match[0]), text) + '"'
