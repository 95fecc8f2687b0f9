"""A call as one JSON object, `{"name": …, "arguments": …}`, which Hermes, Llama and Mistral share."""

from collections.abc import Container
from typing import Any

from greenroom.models.dialects.arguments import GAP, QUOTES, copy_arguments, quoted, string_in, value_text
from greenroom.models.dialects.format import Signature, as_json
from greenroom.models.dialects.scanner import Parse, Scanner, Sink
from greenroom.models.dialects.transcript import Transcript
from greenroom.models.grammar.builder import Builder, literal

_ARGUMENT_KEYS = ("arguments", "parameters")


def write_envelope(name: str, arguments: Any, key: str = "arguments") -> str:
    return f'{{"name": {quoted(name)}, "{key}": {as_json(arguments)}}}'


def open_envelope(builder: Builder, signature: Signature) -> str:
    """The grammar of an envelope, but for its closing brace."""
    words = ['{"name":', quoted(signature.name) + ",", '"arguments":']
    head = builder.terminal(" ".join(f'{literal(word)} " "?' for word in words))
    return f"{head} {signature.arguments(builder)}"


def read_envelope(
    scanner: Scanner, out: Transcript, spill: Sink, stops: tuple[str, ...], only: Container[str] | None = None
) -> Parse[bool]:
    """Reads an envelope with its keys in any order. If it turns out to be no call, what was read goes to `spill`.

    Where no marker announced it, an object is a call only if it has arguments and its name is among `only`.
    """
    tape = scanner.record()
    name: str | None = None
    early: list[str] = []
    started = has_arguments = False
    opened = yield from scanner.accept("{")
    while opened:
        yield from scanner.run(GAP)
        if (yield from scanner.peek()) not in QUOTES:
            break
        key = string_in((yield from value_text(scanner, stops)))
        if only is not None and not started and key not in ("name", "type", "id", *_ARGUMENT_KEYS):
            break
        yield from scanner.run(GAP)
        if not (yield from scanner.peek()):
            break
        arguments_follow = key in _ARGUMENT_KEYS and not has_arguments
        if key == "name" and name is None:
            name = string_in((yield from value_text(scanner, stops)))
            if not name or (only is not None and name not in only):
                break
        elif not arguments_follow:
            yield from value_text(scanner, stops)
        has_arguments = has_arguments or arguments_follow
        if name and not started and (only is None or has_arguments):
            started = True
            scanner.stop_recording()
            out.call(name)
            out.arguments("".join(early))
        if arguments_follow:
            yield from copy_arguments(scanner, out.arguments if started else early.append, stops)
    scanner.stop_recording()
    if not started:
        spill("".join(tape))
        return False
    is_whole = (yield from scanner.accept("}")) or (yield from scanner.peek())
    if is_whole and not has_arguments:
        out.arguments("{}")
    return True
