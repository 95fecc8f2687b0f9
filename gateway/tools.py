"""The checks on a request's tools, whichever protocol brought them."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta

from greenroom.gateway.errors import ApiError
from greenroom.messages.structure import Tool, Toolset

MAX_TOOLS = 1024

# JSON Schema has no \Z, and Python's $ lets a last newline through.
ToolName = Annotated[str, Meta(pattern=r"^[\w.:/-]{1,256}$(?!\n)")]


def toolset(
    tools: Sequence[Tool],
    choice: Literal["auto", "none", "required"] = "auto",
    *,
    named: str | None = None,
    among: Sequence[str] | None = None,
    parallel: bool = True,
) -> Toolset:
    """With `among`, the model is offered only those tools."""
    if len(tools) > MAX_TOOLS:
        raise ApiError(f"A request may have {MAX_TOOLS} tools, and this one has {len(tools)}.", "tools")
    names = Counter(tool.name for tool in tools)
    if twice := [name for name, count in names.items() if count > 1]:
        raise ApiError(f"There is more than one tool named `{twice[0]}`.", "tools")
    if unknown := [name for name in (named, *(among or ())) if name is not None and name not in names]:
        raise ApiError(f"`tool_choice` names `{unknown[0][:256]}`, which is not in `tools`.", "tool_choice")
    offered = tuple(tool for tool in tools if among is None or tool.name in among)
    if choice == "required" and not offered:
        raise ApiError("`tool_choice` requires a call, but there are no tools.", "tool_choice")
    return Toolset(offered, "required" if named else choice, named, parallel and not named)
