"""Every format, under the names that vLLM's flags give them. Detection takes the first that matches."""

from collections.abc import Iterable
from typing import TypeVar

from greenroom.models.dialects.deepseek import DeepSeekV3, DeepSeekV31
from greenroom.models.dialects.format import CallFormat
from greenroom.models.dialects.harmony import HarmonyCalls, HarmonyChannels
from greenroom.models.dialects.hermes import Hermes
from greenroom.models.dialects.llama import Llama
from greenroom.models.dialects.mistral import MistralArgs, MistralList
from greenroom.models.dialects.qwen_xml import QwenXml
from greenroom.models.dialects.reasoning import Block, ReasoningFormat
from greenroom.models.errors import ModelError

Format = TypeVar("Format", bound=CallFormat | ReasoningFormat)

DEFAULT_CALLS = Hermes()

_CALLS = [
    HarmonyCalls(),
    DeepSeekV3(),
    DeepSeekV31(),
    MistralList(),
    MistralArgs(),
    QwenXml(),
    DEFAULT_CALLS,
    Llama(),
]
_REASONING = [
    HarmonyChannels(),
    Block("deepseek_r1", ("deepseek_v3", "qwen3", "glm45"), "<think>", "</think>", gap="\n\n"),
    Block("mistral", (), "[THINK]", "[/THINK]", gap=""),
]

CALL_FORMATS: dict[str, CallFormat] = {entry.name: entry for entry in _CALLS}
REASONING_FORMATS: dict[str, ReasoningFormat] = {entry.name: entry for entry in _REASONING}


def look_up(formats: Iterable[Format], name: str, flag: str) -> list[Format]:
    """The formats that go by this name, of which "none" has none."""
    names = {entry: (entry.name, *entry.aliases) for entry in formats}
    found = [entry for entry in names if name in names[entry]]
    if not found and name != "none":
        known = sorted({"none"}.union(*names.values()))
        raise ModelError(f"{flag} {name!r} is unknown: the choices are {', '.join(known)}")
    return found
