"""Structural tags: vLLM's `structures` and `triggers`, and XGrammar's tree of formats."""

from typing import Annotated, Any, Literal

import msgspec

from greenroom.models.grammar.builder import Builder, either, literal, without
from greenroom.models.grammar.errors import GrammarError
from greenroom.models.grammar.limits import check_depth
from greenroom.models.grammar.notations import decoded, to_lark, to_regex
from greenroom.models.grammar.parameters import parameters

_Some = msgspec.Meta(min_length=1)
_Texts = tuple[Annotated[str, _Some], ...]


class _Node(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Constant(_Node, tag="const_string"):
    value: str


class _Json(_Node, tag="json_schema"):
    json_schema: Any
    style: Literal["json", "qwen_xml"] = "json"


class _Xml(_Node, tag="qwen_xml_parameter"):
    json_schema: Any


class _AnyText(_Node, tag="any_text"):
    excludes: _Texts = ()


class _Grammar(_Node, tag="grammar"):
    grammar: str


class _Regex(_Node, tag="regex"):
    pattern: str


class _Sequence(_Node, tag="sequence"):
    elements: "Annotated[list[_Format], _Some]"


class _Or(_Node, tag="or"):
    elements: "Annotated[list[_Format], _Some]"


class _Tag(_Node, tag="tag"):
    begin: str
    content: "_Format"
    end: str | Annotated[tuple[str, ...], _Some]


class _Triggered(_Node, tag="triggered_tags"):
    triggers: Annotated[_Texts, _Some]
    tags: Annotated[list[_Tag], _Some]
    at_least_one: bool = False
    stop_after_first: bool = False
    excludes: _Texts = ()


class _Separated(_Node, tag="tags_with_separator"):
    tags: Annotated[list[_Tag], _Some]
    separator: str
    at_least_one: bool = False
    stop_after_first: bool = False


class _Optional(_Node, tag="optional"):
    content: "_Format"


class _Star(_Optional, tag="star"):
    pass


class _Plus(_Optional, tag="plus"):
    pass


class _Repeat(_Node, tag="repeat"):
    content: "_Format"
    min: Annotated[int, msgspec.Meta(ge=0, le=100_000)]
    max: Annotated[int, msgspec.Meta(ge=-1, le=100_000)]  # -1 is no bound.


_Format = (
    (_Constant | _Json | _Xml | _AnyText | _Grammar | _Regex)
    | (_Sequence | _Or | _Tag | _Triggered | _Separated)
    | (_Optional | _Star | _Plus | _Repeat)
)
_REPEATS = {_Optional: "?", _Star: "*", _Plus: "+"}


class _Structure(msgspec.Struct):
    begin: str
    end: str
    schema: Any = None


class _Request(msgspec.Struct):
    format: _Format | None = None
    structures: list[_Structure] = []
    triggers: _Texts = ()


def structural_tag(builder: Builder, spec: Any) -> str:
    check_depth(spec)
    try:
        request = msgspec.convert(spec, _Request)
    except msgspec.ValidationError as error:
        raise GrammarError(f"The structural tag is invalid: {error}") from error
    if request.format:
        return _write(builder, request.format)
    if not (request.structures and request.triggers):
        raise GrammarError("A structural tag needs either `format`, or `structures` and `triggers`.")
    tags = [
        _Tag(each.begin, _Json({} if each.schema is None else decoded(each.schema, "schema")), each.end)
        for each in request.structures
    ]
    return _write(builder, _Triggered(request.triggers, tags))


def _write(builder: Builder, node: _Format, ends: tuple[str, ...] = ("",)) -> str:
    """The node, and then one of `ends`. Free text has to know what ends it, since the lexer never backs up."""
    match node:
        case _AnyText(excludes):
            return _text(builder, excludes, ends)
        case _Regex(pattern):
            return either(builder.text_then(to_regex(pattern), end) for end in ends)
        case _Or(elements):
            return builder.rule(either(_write(builder, element, ends) for element in elements))
        case _Sequence(elements):
            return _sequence(builder, elements, ends)
        case _Triggered():
            return _triggered(builder, node, ends)
        case _Constant(value):
            body = builder.text(value)
        case _Json(schema, "json"):
            body = builder.json(schema)
        case _Json(schema) | _Xml(schema):
            body = f'"\\n"? {parameters(builder, schema, lenient=False)}'
        case _Grammar(text):
            body = builder.lark(to_lark(text))
        case _Tag(begin):
            body = f"{builder.text(begin)} {_inside(builder, node)}"
        case _Separated(tags, separator, at_least_one, stop_after_first):
            tag = builder.rule(either(_write(builder, tag) for tag in tags))
            more = "" if stop_after_first else f"({builder.text(separator)} {tag})*"
            body = f"({tag} {more}){'' if at_least_one else '?'}"
        case _Repeat(content, fewest, most):
            body = f"({_write(builder, content)}){{{fewest},{'' if most == -1 else most}}}"
        case _Optional(content):
            body = f"({_write(builder, content)}){_REPEATS[type(node)]}"
    return builder.rule(f"{body} {either(map(builder.text, ends))}")


def _inside(builder: Builder, tag: _Tag) -> str:
    return _write(builder, tag.content, (tag.end,) if isinstance(tag.end, str) else tag.end)


def _text(builder: Builder, excludes: tuple[str, ...], ends: tuple[str, ...]) -> str:
    text = without([excluded for excluded in excludes if excluded not in ends])
    return either(builder.until(end, text) if end else builder.terminal(text) for end in ends)


def _sequence(builder: Builder, elements: list[_Format], ends: tuple[str, ...]) -> str:
    written: list[str] = []
    for element in reversed(elements):
        if written and not any(ends) and _is_open_ended(element):
            raise GrammarError("In a sequence, free text must come last, or before a const_string or a tag.")
        match element:
            case _Constant(value) if value:
                written.append(either(map(builder.text, ends)))
                ends = (value,)
            case _Tag(begin) if begin:
                written.append(f"{_inside(builder, element)} {either(map(builder.text, ends))}")
                ends = (begin,)
            case _:
                written.append(_write(builder, element, ends))
                ends = ("",)
    return builder.rule(" ".join([either(map(builder.text, ends)), *reversed(written)]))


def _is_open_ended(node: _Format) -> bool:
    return isinstance(node, _AnyText) or (isinstance(node, _Triggered) and not node.stop_after_first)


def _triggered(builder: Builder, node: _Triggered, ends: tuple[str, ...]) -> str:
    text = without([excluded for excluded in node.excludes if excluded not in ends])
    direct, after_text = [], []
    for tag in node.tags:
        triggers = [trigger for trigger in set(node.triggers) if tag.begin.startswith(trigger)]
        if len(triggers) != 1:
            raise GrammarError(f"Exactly one trigger must be the start of the tag {literal(tag.begin)}.")
        rest = builder.rule(f"{builder.text(tag.begin.removeprefix(triggers[0]))} {_inside(builder, tag)}")
        direct.append(f"{builder.text(triggers[0])} {rest}")
        after_text.append(f"{builder.until(triggers[0], text)} {rest}")
    first, further = either(direct), either(after_text)
    tail, end = _text(builder, node.excludes, ends), either(map(builder.text, ends))
    if node.stop_after_first:
        return builder.rule(f"{first} {end}" if node.at_least_one else f"{further} {end} | {tail}")
    return builder.rule(f"{first if node.at_least_one else ''} {further}* {tail}")
