"""JSON as models write it, copied as it arrives. Valid JSON passes unchanged, and the usual slips are mended."""

import json
import re

from greenroom.models.dialects.scanner import Parse, Scanner, Sink

CONSTANTS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
QUOTES = {'"': re.compile(r'[^"\\\x00-\x1f]*'), "'": re.compile(r"""[^'"\\\x00-\x1f]*""")}
GAP = re.compile(r"[\s,:]*")

_CLOSERS = {"{": "}", "[": "]"}
_WORD = re.compile(r"""[^\s,:\[\]{}"<`]*""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_JSON_SPACE = " \t\r\n"


def copy_value(scanner: Scanner, sink: Sink, stops: tuple[str, ...]) -> Parse[bool]:
    """One value. A stop outside any string closes what is open. False if the answer ended first.

    A value that was cut off is left open, so that no client takes half a call for a whole one.
    """
    closers: list[str] = []
    counts: list[int] = []  # Of the keys and values in each open container.
    while True:
        gap = yield from scanner.run(GAP)
        if not (character := (yield from scanner.peek())):
            sink(gap)
            return False
        in_object = closers[-1:] == ["}"]
        wants_value = in_object and counts[-1] % 2 == 1
        if character in "}]" or (yield from scanner.sees(*stops)):
            if not closers:
                sink("null")
                return True
            if character == closers[-1] or (character in "}]" and character not in closers[-2:]):
                scanner.take(1)
            sink((":null" if wants_value else "") + _mended(gap, "") + closers.pop())
            counts.pop()
        else:
            is_key = in_object and not wants_value
            if closers:
                sink(_mended(gap, ":" if wants_value else "," if counts[-1] else ""))
                counts[-1] += 1
            if character in _CLOSERS:
                if is_key:
                    sink('"":')
                    counts[-1] += 1
                sink(scanner.take(1))
                closers.append(_CLOSERS[character])
                counts.append(0)
            elif character in QUOTES:
                if not (yield from _copy_string(scanner, sink)):
                    return False
            else:
                word = scanner.take(1) + (yield from scanner.run(_WORD))
                cut_off = closers and not (yield from scanner.peek())
                sink(word if cut_off else quoted(word) if is_key else _scalar(word))
        if not closers:
            return True


def copy_arguments(scanner: Scanner, sink: Sink, stops: tuple[str, ...]) -> Parse[None]:
    """A call's arguments: an object, an object inside a string, or nothing."""
    yield from scanner.run()
    character = yield from scanner.peek()
    if character in ("", "}", ",") or (yield from scanner.sees(*stops)) or (yield from scanner.accept("null", "None")):
        sink("{}")
    elif character in QUOTES:
        text = yield from value_text(scanner, stops)
        inner = (string_in(text) or "").strip()
        sink("{}" if text == '""' else inner if isinstance(decoded(inner), dict) else text)
    else:
        yield from copy_value(scanner, sink, stops)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def decoded(text: str) -> object:
    """The value of strictly valid JSON, and otherwise Ellipsis."""
    try:
        return json.loads(text, parse_constant=int)
    except (ValueError, RecursionError):
        return ...


def string_in(text: str) -> str | None:
    value = decoded(text)
    # Half a surrogate pair, which an escape can spell, can't be sent on.
    return value.encode(errors="replace").decode() if isinstance(value, str) else None


def value_text(scanner: Scanner, stops: tuple[str, ...]) -> Parse[str]:
    parts: list[str] = []
    yield from copy_value(scanner, parts.append, stops)
    return "".join(parts)


def _copy_string(scanner: Scanner, sink: Sink) -> Parse[bool]:
    quote = scanner.take(1)
    sink('"')
    while True:
        yield from scanner.stream(QUOTES[quote], sink)
        character = yield from scanner.peek()
        if character in (quote, ""):
            sink('"' * len(scanner.take(1)))
            return character == quote
        if character == "\\":
            ahead = yield from scanner.peek(2)
            if escape := _ESCAPE.match((yield from scanner.peek(6)) if ahead == "\\u" else ahead):
                sink(scanner.take(escape.end()))
                continue
            if ahead == "\\'":
                scanner.take(1)
        sink(quoted(scanner.take(1))[1:-1])


def _mended(gap: str, separator: str) -> str:
    return gap if gap.strip(_JSON_SPACE) == separator else separator


def _scalar(word: str) -> str:
    return word if _NUMBER.fullmatch(word) else CONSTANTS.get(word) or quoted(word)
