"""Command-line flags, made from the fields of `Options`."""

import inspect
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import typer
from msgspec import inspect as types

from greenroom.gateway.cli.errors import CommandError
from greenroom.messages.base import UNREADABLE
from greenroom.messages.config import Options
from greenroom.messages.kv_events import parse_kv_events
from greenroom.messages.speculation import parse_speculation

_UNITS = {"": 0, "k": 10, "m": 20, "g": 30, "t": 40}


class InvalidOption(CommandError):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{flag_name(field)}: {problem}")
        self.field = field
        self.problem = problem


class Flag(NamedTuple):
    field: str
    kind: Any
    default: Any
    help: str

    @property
    def name(self) -> str:
        return flag_name(self.field)


def flags() -> list[Flag]:
    info = types.type_info(Options)
    assert isinstance(info, types.StructType)
    found = []
    for field in info.fields:
        assert isinstance(field.type, types.Metadata) and field.type.extra_json_schema
        kind = str if field.name.endswith("_bytes") else _python_type(field.type.type)
        found.append(Flag(field.name, kind, field.default, field.type.extra_json_schema["description"]))
    return found


def signature() -> inspect.Signature:
    """What typer reads in place of a function's own parameters."""
    parameters = []
    for flag in flags():
        metavar = "SIZE" if flag.field.endswith("_bytes") else None
        style = (
            typer.Argument(help=flag.help) if flag.field == "model" else typer.Option(help=flag.help, metavar=metavar)
        )
        annotation = Annotated[flag.kind, style]  # type: ignore[name-defined]
        parameters.append(
            inspect.Parameter(flag.field, inspect.Parameter.KEYWORD_ONLY, default=flag.default, annotation=annotation)
        )
    return inspect.Signature(parameters)


def with_flags(command: Callable[..., None], fields: Container[str] = Options.__struct_fields__) -> Callable[..., None]:
    """Has typer pass the flags of these fields, and never MODEL, to a command's last parameter, which takes `**`."""
    *own, _ = inspect.signature(command).parameters.values()
    added = [flag for name, flag in signature().parameters.items() if name in fields and name != "model"]
    command.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    return command


def to_options(values: Mapping[str, Any]) -> Options:
    return read_options(from_words(values))


def from_words(values: Mapping[str, Any]) -> dict[str, Any]:
    """From what typer gives to what a file would."""
    lists = {flag.field for flag in flags() if flag.default == ()}
    return {field: spread(value or ()) if field in lists else value for field, value in values.items()}


def read_options(values: Mapping[str, Any]) -> Options:
    typed = dict(values)
    for field, value in values.items():
        try:
            if field.endswith("_bytes") and isinstance(value, str):
                typed[field] = parse_size(value)
            elif field == "speculative_config" and isinstance(value, str | Mapping):
                typed[field] = parse_speculation(value)
            elif field == "kv_events_config" and isinstance(value, str | Mapping):
                typed[field] = parse_kv_events(value)
        except (CommandError, ValueError) as error:
            raise InvalidOption(field, str(error)) from error
    try:
        return msgspec.convert(typed, Options)
    except msgspec.ValidationError as error:
        problem, _, field = str(error).partition(" - at `$.")
        raise InvalidOption(field.rstrip("`"), problem.replace("`", "")) from error


def for_one_model(values: Mapping[str, Any]) -> list[str]:
    """Those of the fields that make no sense for several models at once."""
    drafting = read_options(values).speculative_config
    own = ["model", "revision", "served_model_name", "chat_template", "lora_modules"]
    return [field for field in own if field in values] + ["speculative_config"] * bool(drafting and drafting.model)


def flag_name(field: str) -> str:
    return "MODEL" if field == "model" else "--" + field.replace("_", "-")


def spread(words: Sequence[str]) -> list[str]:
    """vLLM takes some lists as JSON, so a word that is one counts as its items."""
    items = []
    for word in words:
        try:
            items += msgspec.json.decode(word, type=list[str])
        except UNREADABLE:
            items.append(word)
    return items


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d{1,19}(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", str(text).strip().lower())
    if not found:
        raise CommandError(f"{text!r} is not a size: write it as 1048576, 512M or 4G")
    return int(float(found[1]) * (1 << _UNITS[found[2]]))


def _python_type(info: types.Type) -> Any:
    match info:
        case types.UnionType():
            return _python_type(info.types[0])
        case types.VarTupleType():
            return list[str]
        case types.StructType():
            return str
        case types.LiteralType():
            return Literal[info.values]
    return {types.IntType: int, types.FloatType: float, types.StrType: str, types.BoolType: bool}[type(info)]
