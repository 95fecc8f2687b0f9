"""Whatever a planned grammar lets a model write, the planned reading makes of it what the client asked for."""

import json
import re
from functools import cache

import jsonschema
import pytest

from greenroom.messages.structure import Constraint, Tool, Toolset
from greenroom.models.dialects import Dialect, markers
from greenroom.models.grammar import GrammarError
from tests.models.dialects.families import FAMILIES, PLAIN, Answer, dialect_of, read
from tests.models.walks import Toy

BOOK = {
    "type": "object",
    "properties": {
        "title": {"type": "string", "minLength": 1, "maxLength": 9},
        "note": {"type": ["string", "null"]},
        "shelf": {"enum": ["top", "1"]},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "year": {"anyOf": [{"type": "integer", "minimum": 5, "maximum": 99}, {"type": "string", "maxLength": 1}]},
        "parts": {"type": "array", "items": {"$ref": "#/$defs/part"}, "maxItems": 2},
    },
    "required": ["title", "year", "parts"],
    "additionalProperties": False,
    "$defs": {"part": {"type": "object", "properties": {"ok": {"type": "boolean"}}, "additionalProperties": False}},
}
SCHEMAS = {"book": BOOK, "book.all": {"type": "object", "additionalProperties": False}}
TOOLS = (Tool("book", parameters=BOOK, strict=True), Tool("book.all", strict=True))
GOOD = ("book", {"title": "Emma", "note": "a\nb", "year": 7, "parts": [{"ok": True}]})
BAD = ("book", {"title": "Emma", "year": 700, "parts": []})
FLAG = {"type": "object", "properties": {"name": {"type": "boolean"}}, "required": ["name"]}

every_family = pytest.mark.parametrize("name", FAMILIES)
every_vocabulary = pytest.mark.parametrize("kind", ["special", "added", "spelled"])


@cache
def toy_for(name, kind):
    added = () if kind == "spelled" else (*FAMILIES[name].tokens, "<think>", "</think>")
    return Toy(added, special=kind == "special")


class Planned:
    def __init__(self, name, kind, toolset, constraint=None, prompt="", thinks=True):
        self.toy = toy_for(name, kind)
        self.dialect = dialect_of(name, self.toy.added, thinks=thinks)
        self.reading, self.grammar = self.dialect.plan(FAMILIES[name].prompt + prompt, toolset, constraint)
        self.toy.grammars.check(self.grammar)

    def answers(self, count, begin=""):
        walks = [self.toy.walk(self.grammar, seed, begin) for seed in range(count)]
        ended = [ids for ids in walks if ids is not None]
        assert len(ended) >= count / 2
        return [read(self.reading, self.toy.decode(ids, markers(self.reading))) for ids in ended]

    def accepts(self, *parts):
        text = "".join(part if isinstance(part, str) else self.dialect.calls.write(part) for part in parts)
        return self.toy.accepts(self.grammar, text)


def check_calls(answer):
    for name, arguments in answer.calls:
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])


def said(name, text):
    return f"<|channel|>final<|message|>{text}" if name == "openai" else text


def thought(name):
    return (
        "<|channel|>analysis<|message|>So.<|end|><|start|>assistant" if name == "openai" else "<think>So.</think>\n\n"
    )


def ends_a_thought(kind):
    """Chance alone never spells a marker, so with no such token a walk must not begin a thought."""
    return kind != "spelled"


@every_family
@every_vocabulary
def test_a_required_call_is_valid_whatever_is_sampled(name, kind):
    planned = Planned(name, kind, Toolset(TOOLS, "required"), thinks=ends_a_thought(kind))
    begin = thought(name) if (name, kind) == ("openai", "spelled") else ""
    answers = planned.answers(12, begin)
    for answer in answers:
        assert answer.calls
        assert not answer.content
        check_calls(answer)
    assert any(called == "book" for answer in answers for called, _ in answer.calls)


@every_family
@every_vocabulary
def test_a_named_tool_is_called_exactly_once(name, kind):
    planned = Planned(name, kind, Toolset(TOOLS, named="book"))
    assert planned.accepts([GOOD])
    assert planned.accepts(thought(name), [GOOD])
    assert not planned.accepts([GOOD, GOOD])
    assert not planned.accepts([("book.all", {})])
    assert not planned.accepts([BAD])
    assert not planned.accepts(said(name, "No."))
    assert not planned.accepts(thought(name))


@every_family
@every_vocabulary
def test_strict_tools_leave_text_free_and_hold_a_call_to_its_schema(name, kind):
    planned = Planned(name, kind, Toolset(TOOLS))
    assert planned.accepts(said(name, "1 < 2 {so} [be] it."))
    assert planned.accepts(thought(name), [GOOD])
    assert planned.accepts([GOOD, GOOD]) == (name != "openai")
    assert not planned.accepts([BAD])
    assert not planned.accepts(thought(name), [("other", {})])
    if name not in ("openai", "llama3_json"):
        assert planned.accepts("Let me <see>.", [GOOD])
        assert not planned.accepts("Let me <see>.", [BAD])


@every_family
@pytest.mark.parametrize("kind", ["special", "added"])
def test_every_call_in_a_free_answer_is_valid_if_tools_are_strict(name, kind):
    for answer in Planned(name, kind, Toolset(TOOLS)).answers(16):
        check_calls(answer)


def test_a_marker_spelled_out_opens_a_strict_call_as_its_token_does():
    planned = Planned("hermes", "special", Toolset(TOOLS))
    with pytest.raises(GrammarError):
        planned.toy.grammars.guide(planned.grammar).mask(list(b"Hi <tool_call>free"))


@every_family
def test_without_parallel_calls_there_is_at_most_one_and_its_arguments_are_free(name):
    planned = Planned(name, "special", Toolset((Tool("book", parameters=BOOK),), parallel=False))
    assert planned.accepts(said(name, "Hello."))
    assert planned.accepts([BAD])
    assert not planned.accepts([GOOD, GOOD])


@every_family
@pytest.mark.parametrize("kind", ["special", "added"])
def test_with_a_constraint_and_tools_the_answer_is_one_or_the_other(name, kind):
    planned = Planned(name, kind, Toolset(TOOLS), Constraint("json", FLAG))
    assert planned.accepts(said(name, '{"name": true}'))
    assert planned.accepts(thought(name), [GOOD])
    assert not planned.accepts(said(name, "Hello."))
    for answer in planned.answers(10):
        check_calls(answer)
        if answer.calls:
            assert not answer.content
        else:
            jsonschema.validate(json.loads(answer.content), FLAG)


@every_family
@pytest.mark.parametrize("kind", ["special", "added"])
@pytest.mark.parametrize("tools", [(), TOOLS[1:]])
def test_a_constrained_answer_after_reasoning_keeps_its_whitespace_and_markup(name, kind, tools):
    pattern = r"\n{0,3} ?a<tool_call>\[TOOL_CALLS\]<think> ?"
    prompt = "<|channel|>analysis<|message|>" if name == "openai" else "<think>\n"
    answers = Planned(name, kind, Toolset(tools), Constraint("regex", pattern), prompt).answers(10)
    assert any(answer.thought for answer in answers)
    assert all(re.fullmatch(pattern, answer.content) for answer in answers if not answer.calls)


def test_with_a_constraint_and_no_tools_there_is_nothing_to_parse():
    reading, grammar = Dialect.detect(PLAIN, {}).plan("", Toolset(), Constraint("choice", ["<tool_call>", "<think>"]))
    assert reading is None
    assert Toy().accepts(grammar, "<think>")


def test_a_constraint_that_spells_out_the_reasoning_describes_the_whole_turn():
    planned = Planned("hermes", "added", Toolset(), Constraint("regex", "<think>a</think>b"))
    assert planned.accepts("<think>a</think>b")
    assert read(planned.reading, "<think>a</think>b") == Answer("<think>a</think>b")


@every_family
def test_whitespace_in_a_call_is_bounded(name):
    toolset = Toolset(
        (Tool("f", parameters={**FLAG, "properties": {"name": {"type": "array", "maxItems": 0}}}),), named="f"
    )
    planned = Planned(name, "special", toolset, prompt="</think>")
    planned.toy = Toy(planned.toy.added)
    planned.toy._weights = [10**9 if piece.isspace() else 1 for piece in planned.toy.pieces]
    ids = planned.toy.walk(planned.grammar, 0, thought(name) if name == "openai" else "", most_tokens=600)
    ((_, arguments),) = read(planned.reading, planned.toy.decode(ids, markers(planned.reading))).calls
    assert json.loads(arguments) == {"name": []}


@every_family
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(name):
    tags = {"type": "array", "uniqueItems": True, "items": {"type": "string", "format": "path", "pattern": "(?!x)"}}
    schema = {"type": "object", "properties": {"tags": tags}, "required": ["tags"]}
    planned = Planned(name, "special", Toolset((Tool("f", parameters=schema),), "required"))
    assert planned.accepts([("f", {"tags": ["a"]})])
    assert not planned.accepts([("f", {"tags": [1]})])
    with pytest.raises(GrammarError, match="uniqueItems"):
        Planned(name, "special", Toolset((Tool("f", parameters=schema, strict=True),)))


@pytest.mark.parametrize(
    ("name", "toolset", "message"),
    [
        ("hermes", Toolset(TOOLS, named="gone"), "no tool is named 'gone'"),
        ("hermes", Toolset((), "required"), "there are no tools"),
        ("hermes", Toolset((Tool("f", parameters={"type": "string"}),), "required"), "type object"),
        ("mistral_args", Toolset((Tool("a b"),), "required"), "space or a bracket"),
        ("qwen3_coder", Toolset((Tool("f", parameters={"minProperties": 1}, strict=True),)), "minProperties"),
    ],
)
def test_a_demand_that_cannot_be_met_is_refused_by_name(name, toolset, message):
    with pytest.raises(GrammarError, match=message):
        dialect_of(name).plan("", toolset, None)
