"""A client's JSON schema, made ready for llguidance."""

import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from greenroom.models.grammar.errors import GrammarError
from greenroom.models.grammar.limits import check_depth

Schema = dict[str, Any]

_HOLD_SCHEMAS = {
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
}
_HOLD_NAMED_SCHEMAS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_ASSERTIONS = {
    *_HOLD_SCHEMAS,
    *("properties", "patternProperties", "dependentSchemas", "dependentRequired", "dependencies", "required"),
    *("$ref", "type", "enum", "const", "pattern", "format", "minLength", "maxLength"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minItems", "maxItems", "uniqueItems", "minContains", "maxContains", "minProperties", "maxProperties"),
}
_BY_LETTERS = {keyword.lower(): keyword for keyword in _ASSERTIONS}
# Schema generators write these, and they forbid nothing.
_VACUOUS = {"uniqueItems": False, "propertyNames": {"type": "string"}}
_LOOKAROUND = re.compile(r"\(\?<?[=!]|\\[bB1-9]")


def enforceable(schema: Any, *, lenient: bool) -> Schema:
    """`lenient` is for tools that aren't strict: what can't be enforced is left out, not refused."""
    if schema is False:
        raise GrammarError("The schema is `false`, which no answer can satisfy.")
    if not isinstance(schema, dict | bool):
        raise GrammarError("A JSON schema must be an object or a boolean.")
    check_depth(schema)

    def clean(node: Schema) -> Schema:
        if isinstance(reference := node.get("$ref"), str) and "://" in reference and "$id" not in schema:
            raise GrammarError(f"The schema refers to {reference!r}. Other documents are never fetched.")
        if not lenient:
            _check_spelling(node)
        elif _LOOKAROUND.search(str(node.get("pattern", ""))):
            del node["pattern"]
        return {key: value for key, value in node.items() if (key, value) not in _VACUOUS.items()}

    schema = {} if schema is True else schema
    cleaned: Schema = _rewrite(schema, clean)
    return cleaned


def nested(schema: Schema, pointer: str) -> Schema:
    """The schema as it must read once it sits at `pointer` inside another."""

    def move(node: Schema) -> Schema:
        reference = node.get("$ref")
        if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
            node["$ref"] = pointer + reference[1:]
        return node

    check_depth(schema)
    moved: Schema = schema if "$id" in schema else _rewrite(schema, move)
    return moved


def resolve(root: Schema, reference: Any) -> Any:
    """What a JSON pointer in a `$ref` names, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node: Any = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, list):
            node = node[int(step)] if step.isdecimal() and len(step) < 9 and int(step) < len(node) else None
        elif isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return node


def assertions(node: Schema) -> set[str]:
    """The keywords that restrict a value, as against those that describe it."""
    return {key for key in node.keys() & _ASSERTIONS if (key, node[key]) not in _VACUOUS.items()}


def _rewrite(node: Any, change: Callable[[Schema], Schema]) -> Any:
    if isinstance(node, list):
        return [_rewrite(item, change) for item in node]
    if not isinstance(node, dict):
        return node
    node = change(dict(node))
    for key, value in node.items():
        if key in _HOLD_SCHEMAS:
            node[key] = _rewrite(value, change)
        elif key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            node[key] = {name: _rewrite(child, change) for name, child in value.items()}
    return node


def _check_spelling(node: Schema) -> None:
    """JSON Schema has unknown keywords ignored, which is right for annotations and a trap for `max_length`."""
    for key in node:
        meant = _BY_LETTERS.get(re.sub(r"[-_ ]", "", str(key)).lower())
        if meant and meant not in node:
            raise GrammarError(f"The schema keyword {key!r} is unknown and would be ignored. Did you mean {meant!r}?")
