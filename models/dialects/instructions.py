"""What a model is told about tools when its template tells it nothing. The wording is tuned on SmolLM2-360M."""

import json
from collections.abc import Sequence
from typing import Any

from greenroom.messages.structure import Tool
from greenroom.models.dialects.format import CallFormat

# Without this a small model answers a result by making the same call again.
AFTER_RESULTS = "Use this result to answer in plain words."

_TEXT = """\
You can call these functions:
<tools>
{tools}
</tools>

To call a function, reply in exactly this form, with the values filled in:
{examples}

If no function is needed, answer directly."""
_MOST_EXAMPLES = 4
_PLACEHOLDERS: dict[str, Any] = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


def described(tool: Tool) -> dict[str, Any]:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def instructions(tools: Sequence[Tool], calls: CallFormat) -> str:
    """The examples have the real names in them, since a small model copies an example and can't read a schema."""
    return _TEXT.format(
        tools="\n".join(json.dumps(described(tool), ensure_ascii=False) for tool in tools),
        examples="\n".join(calls.write([(tool.name, _example(tool))]) for tool in tools[:_MOST_EXAMPLES]),
    )


def _example(tool: Tool) -> dict[str, Any]:
    match tool.parameters:
        case {"properties": dict(properties), "required": list(required)}:
            return {key: _placeholder(schema) for key, schema in properties.items() if key in required}
        case {"properties": dict(properties)}:
            return {key: _placeholder(schema) for key, schema in properties.items()}
    return {}


def _placeholder(schema: Any) -> Any:
    return _PLACEHOLDERS.get(str(schema.get("type")), "...") if isinstance(schema, dict) else "..."
