"""An object as Qwen's XML parameters. A plain string is written bare, and any other value as JSON."""

import json
from typing import Any, NamedTuple

from greenroom.models.grammar.builder import NEWLINE, Builder, either, literal, without
from greenroom.models.grammar.errors import GrammarError
from greenroom.models.grammar.schema import Schema, assertions, enforceable, nested, resolve

PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
UNCLOSED = "\n</function>\n</tool_call>"  # Ends a last parameter whose closing tag the model forgot.

_KINDS = frozenset({"string", "number", "boolean", "null", "object", "array"})
_BARE_KEYWORDS = ({"type", "minLength", "maxLength"}, {"type", "enum"}, {"type", "const"})
_MOST_ALTERNATIVES = 256


class Shape(NamedTuple):
    kinds: frozenset[str]  # The JSON types that a value may have.
    bare: tuple[Schema, ...] = ()  # If it is a plain string or null: the alternatives.

    @property
    def is_bare(self) -> bool:
        return bool(self.bare)


def shape_of(root: Schema, key: str) -> Shape:
    properties = root.get("properties")
    pending = [properties.get(key) if isinstance(properties, dict) else None]
    leaves: list[Schema] = []
    is_plain = True
    for _ in range(_MOST_ALTERNATIVES):
        if not isinstance(node := pending.pop(), dict):
            break
        keywords = assertions(node)
        branch = next((word for word in ("$ref", "anyOf", "oneOf", "allOf") if word in keywords), None)
        if branch and not keywords & {"type", "enum", "const"}:
            children = [resolve(root, node[branch])] if branch == "$ref" else node[branch]
            if not (isinstance(children, list) and children):
                break
            is_plain &= len(keywords) == 1 and (branch == "anyOf" or len(children) == 1)
            pending += children
        else:
            is_plain &= any(keywords <= allowed for allowed in _BARE_KEYWORDS)
            leaves.append(node)
        if not pending:
            kinds = frozenset[str]().union(*map(_kinds, leaves))
            return Shape(kinds, tuple(leaves) if is_plain and kinds - {"null"} == {"string"} else ())
    return Shape(_KINDS)


def kind_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}
    return kinds.get(type(value), "null")


def parameters(builder: Builder, schema: Any, *, lenient: bool) -> str:
    """The grammar of the parameters, in the schema's order, each on lines of its own."""
    schema = enforceable(schema, lenient=lenient)
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list) and all(isinstance(n, str) for n in required)):
        raise GrammarError("In a schema, `properties` must be an object and `required` a list of names.")
    unenforced = assertions(schema) - {"type", "properties", "required", "additionalProperties"}
    if not (properties or isinstance(schema.get("additionalProperties", True), bool)):
        unenforced.add("additionalProperties")
    if unenforced and not lenient:
        raise GrammarError(f"In XML parameters, {', '.join(sorted(unenforced))} can't be enforced at the top level.")
    keys = dict.fromkeys([*(key for key in properties if properties[key] is not False), *required])
    if not keys and schema.get("additionalProperties") is not False:
        head = builder.terminal(rf"{literal(PARAMETER)} /[^>\n]+/ {literal('>')} {NEWLINE}")
        return f"({head} {_closed(builder, _text())} {NEWLINE})*"
    return builder.rule(
        " ".join(f"({_parameter(builder, schema, key, lenient)}){'' if key in required else '?'}" for key in keys)
        or '""'
    )


def _parameter(builder: Builder, root: Schema, key: str, lenient: bool) -> str:
    if ">" in key or "\n" in key:
        raise GrammarError(f"An XML parameter can't have the name {key!r}.")
    if (shape := shape_of(root, key)).is_bare:
        value = _closed(builder, either(map(_bare, shape.bare)))
    else:
        schema = root.get("properties", {}).get(key, root.get("additionalProperties", True))
        if '"$ref"' in json.dumps(schema):
            schema = {**nested(schema, "#/$defs/root"), "$defs": {"root": nested(root, "#/$defs/root")}}
        value = f"{builder.json(schema, lenient=lenient)} {NEWLINE} {literal(END_PARAMETER)}"
    return f"{literal(f'{PARAMETER}{key}>')} {NEWLINE} {value} {NEWLINE}"


def _closed(builder: Builder, text: str) -> str:
    return builder.terminal(f"{text} {NEWLINE} {literal(END_PARAMETER)}")


def _text() -> str:
    return without([END_PARAMETER, UNCLOSED])


def _bare(leaf: Schema) -> str:
    kinds = _kinds(leaf)
    if "enum" in leaf or "const" in leaf:
        texts = ["null" if value is None else value for value in _values(leaf) if kind_of(value) in kinds]
        if not texts:
            raise GrammarError("A parameter's `enum` has no value of its type.")
        return either(map(literal, texts))
    shortest, longest = leaf.get("minLength", 0), leaf.get("maxLength")
    if type(shortest) is not int or not (longest is None or (type(longest) is int and longest >= shortest)):
        raise GrammarError("`minLength` and `maxLength` must be whole numbers, in that order.")
    text = _text()
    if shortest or longest is not None:
        text = f"({text} & /(?s:.){{{shortest},{'' if longest is None else longest}}}/)"
    return either(option for kind, option in {"string": text, "null": '"null"'}.items() if kind in kinds)


def _values(leaf: Schema) -> list[Any]:
    return [leaf["const"]] if "const" in leaf else leaf["enum"] if isinstance(leaf["enum"], list) else []


def _kinds(leaf: Schema) -> frozenset[str]:
    named = leaf.get("type")
    names = {"number" if name == "integer" else str(name) for name in (named if isinstance(named, list) else [named])}
    kinds = _KINDS & names or _KINDS
    return kinds & {*map(kind_of, _values(leaf))} if "enum" in leaf or "const" in leaf else kinds
