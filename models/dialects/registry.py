"""Every format, under the names that vLLM's flags give them. Detection takes the first that matches."""

from collections.abc import Mapping
from typing import TypeVar

from greenroom.models.dialects.format import CallFormat
from greenroom.models.dialects.hermes import Hermes
from greenroom.models.dialects.reasoning import MISTRAL_THINK, THINK, ReasoningFormat
from greenroom.models.errors import ModelError

Format = TypeVar("Format", CallFormat, ReasoningFormat)

DEFAULT_CALLS = Hermes()
CALL_FORMATS: dict[str, CallFormat] = {calls.name: calls for calls in [DEFAULT_CALLS]}
REASONING_FORMATS: dict[str, ReasoningFormat] = {reasoning.name: reasoning for reasoning in [THINK, MISTRAL_THINK]}


def look_up(formats: Mapping[str, Format], name: str, flag: str) -> Format | None:
    known = {alias: entry for entry in formats.values() for alias in (entry.name, *entry.aliases)}
    if name != "none" and name not in known:
        raise ModelError(f"{flag} {name!r} is unknown: the choices are {', '.join(sorted([*known, 'none']))}")
    return known.get(name)
