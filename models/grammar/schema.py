"""A client's JSON schema, made ready for llguidance."""

import re
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

from greenroom.models.grammar.errors import GrammarError
from greenroom.models.grammar.limits import MAX_PROPERTIES, MAX_REGEX_CHARACTERS, check_chain, check_depth, check_size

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
# One space, or one line break and an indent. A model that loves whitespace still has to get on with it.
_SPACE = r"[ \t]|\r?\n[ \t]{0,40}"
_LOOKAROUND = re.compile(r"\(\?<?[=!]|\\[bB1-9]")


def enforceable(schema: Any, *, lenient: bool) -> Schema:
    """`lenient` is for tools that aren't strict: what can't be enforced is left out, not refused."""
    if schema is False:
        raise GrammarError("The schema is `false`, which no answer can satisfy.")
    if not isinstance(schema, dict | bool):
        raise GrammarError("A JSON schema must be an object or a boolean.")
    schema = {} if schema is True else schema
    check_depth(schema)
    _check_ending(schema, _check_extent(schema))

    def clean(node: Schema) -> Schema:
        if isinstance(reference := node.get("$ref"), str) and "://" in reference and "$id" not in schema:
            raise GrammarError(f"The schema refers to {reference!r}. Other documents are never fetched.")
        if not lenient:
            _check_spelling(node)
        elif _LOOKAROUND.search(str(node.get("pattern", ""))):
            del node["pattern"]
        return {key: value for key, value in node.items() if (key, value) not in _VACUOUS.items()}

    cleaned: Schema = _rewrite(schema, clean)
    return cleaned


def compilable(schema: Any, *, lenient: bool = False) -> Schema:
    """With our options for llguidance, in place of any that the client gave."""
    return enforceable(schema, lenient=lenient) | {"x-guidance": {"whitespace_pattern": _SPACE, "lenient": lenient}}


def nested(schema: Schema, pointer: str) -> Schema:
    """The schema as it must read once it sits at `pointer` inside another."""

    def move(node: Schema) -> Schema:
        reference = node.get("$ref")
        if isinstance(reference, str) and (reference == "#" or reference.startswith("#/")):
            node["$ref"] = pointer + reference[1:]
        return node

    check_depth(schema)
    return {key: value for key, value in _rewrite(schema, move).items() if key not in ("$id", "$schema")}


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


def _objects(value: Any) -> Iterator[tuple[Schema, int]]:
    """Every JSON object, not only those where a schema belongs, since a `$ref` can point anywhere."""
    pending = [(value, 1)]
    while pending:
        value, depth = pending.pop()
        if isinstance(value, dict):
            yield value, depth
            pending += [(child, depth + 1) for child in value.values()]
        elif isinstance(value, list):
            pending += [(child, depth) for child in value]


def _check_extent(schema: Schema) -> list[str]:
    """Returns the references."""
    depths: dict[str, int] = {}
    names = 0
    for node, depth in _objects(schema):
        if isinstance(reference := node.get("$ref"), str):
            depths[reference] = max(depth, depths.get(reference, 0))
        if isinstance(pattern := node.get("pattern"), str):
            check_size(len(pattern), MAX_REGEX_CHARACTERS, "A pattern")
        names += len({*_typed(node, "properties", dict), *map(str, _typed(node, "required", list))})
    if names > MAX_PROPERTIES:
        raise GrammarError(f"The schema is too large: it has {names} properties, and the most is {MAX_PROPERTIES}.")
    check_chain(depths.values(), "different `$ref`s")
    return list(depths)


def _check_ending(schema: Schema, references: list[str]) -> None:
    """Refuses a schema that must contain itself. llguidance would take it, and generate until `max_tokens`."""
    endless = set(references)
    waiting: dict[str, set[str]] = {reference: set() for reference in references}
    while references:
        if (reference := references.pop()) in endless:
            if blockers := _blockers(resolve(schema, reference), endless):
                for blocker in blockers:
                    waiting[blocker].add(reference)
            else:
                endless.remove(reference)
                references += waiting[reference]
    if blockers := _blockers(schema, endless):
        raise GrammarError(f"No answer can satisfy the schema: {min(blockers)!r} recurses with no way to end.")


def _blockers(node: Any, endless: set[str]) -> set[str]:
    """The endless references that stand between this schema and a finite value."""
    if not isinstance(node, dict):
        return set()
    needed = list(_typed(node, "allOf", list))
    if node.get("type") == "object":
        needed += map(_typed(node, "properties", dict).get, set(map(str, _typed(node, "required", list))))
    if node.get("type") == "array" and node.get("minItems") and "prefixItems" not in node:
        needed.append(node.get("items"))
    found = [endless & {str(node.get("$ref"))}, *(_blockers(child, endless) for child in needed)]
    for keyword in ("anyOf", "oneOf"):
        options = [_blockers(option, endless) for option in _typed(node, keyword, list)]
        found += options if all(options) else []
    return set().union(*found)


def _typed(node: Schema, keyword: str, kind: type) -> Any:
    """llguidance reports a keyword of the wrong type, so here it only has to be harmless."""
    value = node.get(keyword)
    return value if isinstance(value, kind) else kind()


def _check_spelling(node: Schema) -> None:
    """JSON Schema has unknown keywords ignored, which is right for annotations and a trap for `max_length`."""
    for key in node:
        meant = _BY_LETTERS.get(re.sub(r"[-_ ]", "", str(key)).lower())
        if meant and meant not in node:
            raise GrammarError(f"The schema keyword {key!r} is unknown and would be ignored. Did you mean {meant!r}?")
