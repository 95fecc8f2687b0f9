"""The Responses API's tools. A model knows only functions with one name each, so other kinds are made into those."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from greenroom.gateway.errors import ApiError
from greenroom.gateway.tools import ToolName, toolset
from greenroom.messages.base import UNREADABLE
from greenroom.messages.structure import Tool, Toolset

_CALLABLE = ("function", "custom")
_ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class CustomFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "grammar"]
    syntax: str | None = None
    definition: str | None = None


class ToolSpec(msgspec.Struct, omit_defaults=True):
    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: CustomFormat | None = None
    tools: "list[ToolSpec] | None" = None


class ToolChoice(msgspec.Struct, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: Literal["auto", "required"] | None = None
    tools: "list[ToolChoice] | None" = None


class Target(NamedTuple):
    """What the client knows a tool as."""

    name: str
    namespace: str | None = None
    custom: bool = False


class Toolbox:
    def __init__(self, specs: Sequence[ToolSpec]) -> None:
        # The other kinds, such as web search, are tools that OpenAI's own servers run.
        self.specs = [spec for spec in specs if spec.type in (*_CALLABLE, "namespace")]
        self._tools: list[Tool] = []
        self._targets: dict[str, Target] = {}
        for spec in self.specs:
            if spec.type == "namespace":
                members = [member for member in spec.tools or () if member.type in _CALLABLE]
                for place, member in enumerate(members):  # Said once, since it may run to pages.
                    self._add(member, _name(spec), None if place else spec.description)
            else:
                self._add(spec)

    def target(self, name: str) -> Target:
        """A model may call a tool that there isn't. It is for the client to tell it so."""
        return self._targets.get(name, Target(name))

    def toolset(self, choice: Literal["auto", "none", "required"] | ToolChoice, parallel: bool) -> Toolset:
        if isinstance(choice, str):
            return toolset(self._tools, choice, parallel=parallel)
        if choice.type in _CALLABLE:
            return toolset(self._tools, named=self._names(choice)[0])
        if choice.type == "allowed_tools":
            among = [name for allowed in choice.tools or () for name in self._names(allowed)]
            return toolset(self._tools, choice.mode or "auto", among=among, parallel=parallel)
        raise ApiError.unsupported(f"A `tool_choice` of type `{choice.type[:50]}`", "tool_choice")

    def _add(self, spec: ToolSpec, namespace: str | None = None, preface: str | None = None) -> None:
        custom, name = spec.type == "custom", flat_name(namespace, _name(spec))
        notes = [preface, spec.description]
        if spec.format and spec.format.definition:
            notes.append(f"`input` must follow this {spec.format.syntax} grammar:\n{spec.format.definition}")
        parameters = _ONE_STRING if custom else spec.parameters
        self._tools.append(Tool(name, "\n\n".join(filter(None, notes)), parameters, custom or bool(spec.strict)))
        self._targets[name] = Target(_name(spec), namespace, custom)

    def _names(self, choice: ToolChoice) -> list[str]:
        if choice.type == "namespace":
            return [name for name, target in self._targets.items() if target.namespace == choice.name]
        if choice.type not in _CALLABLE:
            return []
        if not choice.name:
            raise ApiError(f"A `tool_choice` of type `{choice.type}` needs a `name`.", "tool_choice")
        exact = flat_name(choice.namespace, choice.name)
        if exact in self._targets or choice.namespace:
            return [exact]
        return [name for name, target in self._targets.items() if target.name == choice.name] or [exact]


def flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    return msgspec.json.encode({"input": text}).decode()


def custom_input(arguments: str) -> str:
    """Arguments that were cut off are passed on as they are."""
    try:
        return msgspec.json.decode(arguments, type=dict[str, str])["input"]
    except (KeyError, *UNREADABLE):
        return arguments


def _name(spec: ToolSpec) -> str:
    if spec.name is None:
        raise ApiError(f"A tool of type `{spec.type}` needs a `name` beside its `type`.", "tools")
    return spec.name
