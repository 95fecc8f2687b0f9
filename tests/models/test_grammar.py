import json
import random
import re
import subprocess
import sys
from contextlib import suppress

import jsonschema
import pytest

from greenroom.messages.structure import Constraint
from greenroom.models.grammar import GrammarError, grammar_for, guide, load_grammars
from greenroom.models.vocabulary import load_vocabulary
from tests.checkpoints import real_checkpoint
from tests.models.walks import Toy, allowed, allows

TOY = Toy(["<|call|>"])
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}
TREE = {
    "type": "object",
    "properties": {
        "size": {"type": "number", "exclusiveMinimum": 0, "maximum": 2.5},
        "max_length": {"type": "string", "maxLength": 2, "x-note": "an annotation"},
        "next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]},
    },
    "required": ["size", "next"],
    "additionalProperties": False,
}


def grammar(kind, spec=None):
    return grammar_for(Constraint(kind, spec), TOY.added)


def chain(length, link=lambda reference: {"type": "array", "items": reference}):
    links = {str(n): link({"$ref": f"#/$defs/{n + 1}"}) for n in range(length)}
    return {"$ref": "#/$defs/0", "$defs": {**links, str(length): {"type": "null"}}}


def rules(length):
    return "start: r0\n" + "".join(f"r{n}: r{n + 1}\n" for n in range(length)) + f'r{length}: "a"'


def tag(begin, content, end):
    return {"type": "tag", "begin": begin, "content": content, "end": end}


def formatted(kind, **fields):
    return {"type": "structural_tag", "format": {"type": kind, **fields}}


@pytest.mark.parametrize("schema", [FLAG, TREE, json.dumps(TREE), {"enum": ["é", 1, None]}])
def test_whatever_is_sampled_under_a_schema_validates(schema):
    for seed in range(10):
        text = TOY.decode(TOY.walk(grammar("json", schema), seed))
        jsonschema.validate(json.loads(text), json.loads(schema) if isinstance(schema, str) else schema)


TEXT, FLAGGED = {"type": "any_text"}, {"type": "json_schema", "json_schema": FLAG}
LEGACY = {"structures": [{"begin": "<f=a>", "schema": FLAG, "end": "</f>"}], "triggers": ["<f="]}
CALL = '<f=a>{"ok":true}</f>'
TAGS = [tag("<f=a>", FLAGGED, "</f>")]


@pytest.mark.parametrize(
    ("kind", "spec", "good", "bad"),
    [
        ("json", True, ["1", '"a"', "[{}]"], ["", "a"]),
        ("json_object", None, ["{}", '{\n  "a": [1]\n}'], ["[]", "{} ", " {}", "{\n\n}"]),
        ("regex", r"^\d{2}/[a-z]+\.$", ["12/ab."], ["12/ab", "١٢/a."]),
        ("regex", "", [""], ["a"]),
        ("choice", ["a", "ab", '"\\\n😀', ""], ["a", "ab", '"\\\n😀', ""], ["b"]),
        ("grammar", 'root ::= word "s" # the root\nword ::= [a-z]+ | "root"', ["cats"], ["cat"]),
        ("grammar", 'root ::= "(" root* ")"', ["(()())"], ["(()"]),
        ("grammar", 'start: "[" N ("," N)* "]"\nN: /[0-9\']+/', ["[1,2']"], ["[]"]),
        ("grammar", "?pair: 'a\"' digit\ndigit: '1' | \"'\"", ['a"1', "a\"'"], ["1"]),
        ("grammar", f'start: "=" %json {json.dumps(FLAG)}', ['={"ok": true}'], ['={"ok":   true}']),
        ("structural_tag", LEGACY, ["", f"a <f {CALL} b {CALL}"], ["<f=b>", '<f=a>{"ok":1}</f>']),
        ("structural_tag", json.dumps(LEGACY), [CALL], ["<f="]),
        (
            "structural_tag",
            formatted("triggered_tags", triggers=["<f="], tags=TAGS, at_least_one=True, stop_after_first=True),
            [CALL],
            ["", f"a{CALL}", f"{CALL}a"],
        ),
        (
            "structural_tag",
            formatted("triggered_tags", triggers=["<|call|>"], tags=[tag("<|call|>f", FLAGGED, "")], excludes=["no"]),
            ['yes<|call|>f{"ok":true}'],
            ["yes<|call|>g", "a no"],
        ),
        (
            "structural_tag",
            formatted("tags_with_separator", tags=TAGS, separator=","),
            ["", f"{CALL},{CALL}"],
            [CALL * 2, f"{CALL},"],
        ),
        (
            "structural_tag",
            formatted("sequence", elements=[tag("<t>", TEXT, ["</t>", "."]), TEXT, *TAGS]),
            [f"<t>a<b</t>c{CALL}", f"<t>.{CALL}"],
            ["<t>a", "<t>a</t>"],
        ),
        ("structural_tag", {"format": tag("(", {"type": "regex", "pattern": ".+"}, ")")}, ["(a)b)"], ["(a"]),
        (
            "structural_tag",
            formatted("repeat", min=1, max=2, content={"type": "or", "elements": [FLAGGED, *TAGS]}),
            [CALL, f'{CALL}{{"ok":false}}'],
            ["", CALL * 3],
        ),
        (
            "structural_tag",
            formatted("qwen_xml_parameter", json_schema=FLAG),
            ["<parameter=ok>\ntrue\n</parameter>\n"],
            ["<parameter=ok>\n1\n</parameter>\n"],
        ),
    ],
)
def test_a_constraint_takes_its_own_texts_and_no_others(kind, spec, good, bad):
    assert [text for text in good + bad if TOY.accepts(grammar(kind, spec), text)] == good


@pytest.mark.parametrize(
    ("kind", "spec", "cause"),
    [
        ("json", {"type": "colour"}, "colour"),
        ("json", {"$ref": "#/$defs/gone"}, "/$defs/gone"),
        ("json", {"$ref": "https://example.invalid/a.json"}, "never fetched"),
        ("json", {"type": "string", "pattern": "(ab"}, "unclosed group"),
        ("json", {"type": "string", "max_length": 3}, "maxLength"),
        ("json", {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
        ("json", {"type": "integer", "minimum": 3, "maximum": 1}, "Unsatisfiable"),
        ("json", {"oneOf": [{"type": "object"}, FLAG]}, "may overlap"),
        ("json", {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "no way to end"),
        ("json", False, "no answer"),
        ("json", "{oops", "not valid JSON"),
        ("json", [FLAG], "must be an object"),
        ("json", json.loads('{"items":' * 200 + "{}" + "}" * 200), "nested too deeply"),
        ("json", chain(2000), "too many different `$ref`s"),
        ("json", {"required": [str(n) for n in range(6000)]}, "6000 properties"),
        ("json", {"const": "a" * 1_000_000}, "too large"),
        ("regex", "(?=a)a", "look-around"),
        ("regex", r"[^\s\S]", "no text can satisfy"),
        ("regex", "a\\", "backslash"),
        ("regex", 7, "must be a string"),
        ("choice", [], "one or more strings"),
        ("choice", ["\ud83c"], "can't be written"),
        ("grammar", "root ::= gone", "'gone' not found"),
        ("grammar", "start: gone", "gone"),
        ("grammar", "just words", "no rules"),
        ("grammar", rules(2000), "too many rules"),
        ("structural_tag", {}, "needs either"),
        ("structural_tag", formatted("poem"), "poem"),
        ("structural_tag", {**LEGACY, "triggers": ["<g"]}, "Exactly one trigger"),
        ("structural_tag", formatted("sequence", elements=[TEXT, FLAGGED]), "must come last"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_what_cannot_be_enforced_is_refused_with_the_cause(kind, spec, cause):
    with pytest.raises(GrammarError, match=re.escape(cause)):
        TOY.grammars.check(grammar(kind, spec))


def test_the_deepest_grammars_within_the_limits_compile_on_a_small_stack():
    script = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
from tests.models.walks import Toy
threading.stack_size(2 << 20)
print(list(ThreadPoolExecutor().map(Toy().grammars.check, sys.stdin)), {"torch", "transformers"} & {*sys.modules})
"""
    deepest = "\n".join([grammar("json", chain(370)), grammar("grammar", rules(1490))])
    run = subprocess.run([sys.executable, "-c", script], input=deepest, capture_output=True, text=True)
    assert run.stdout == "[None, None] set()\n"


def test_a_mask_depends_on_the_ids_alone():
    tree = grammar("json", TREE)
    ids, guide = TOY.walk(tree, 3), TOY.grammars.guide(tree)
    for count in range(len(ids) + 1):
        mask = guide.mask(ids[:count])
        assert guide.mask(ids[:count]) is mask
        assert not allows(mask, TOY.pad)
        assert count % 7 or mask == TOY.grammars.guide(tree).mask(ids[:count])
    assert allowed(mask) == allowed(guide.mask([*ids, TOY.eos])) == [TOY.eos]


def test_a_token_outside_the_mask_fails_the_guide_for_good():
    guide = TOY.grammars.guide(grammar("json_object"))
    for _ in range(2):
        with pytest.raises(GrammarError):
            guide.mask(list(b"x"))


def test_a_model_that_prefers_whitespace_still_ends_at_the_closing_brace():
    folder = real_checkpoint()
    guide, ids = load_grammars(folder, 49152, (0, 2)).guide(grammar("json", FLAG)), []
    while not allows(mask := guide.mask(ids), 2):
        ids.append(next(token for token in (198, 216, allowed(mask)[0]) if allows(mask, token)))
        assert len(ids) < 300
    text = b"".join(map(load_vocabulary(folder).piece, ids)).decode()
    jsonschema.validate(json.loads(text), FLAG)
    assert text.endswith("}")
    assert (allowed(mask), len(mask)) == ([0, 2], 49152 // 8)


def test_guides_of_one_grammar_compile_it_once_and_go_their_own_ways(monkeypatch):
    compiles, compile_ = [], guide._compile
    monkeypatch.setattr(guide, "_compile", lambda *arguments: compiles.append(1) or compile_(*arguments))
    first, second = (TOY.grammars.guide(grammar("regex", "a1|b2")) for _ in range(2))
    assert allowed(first.mask([ord("a")])) == [ord("1")]
    assert allowed(second.mask([ord("b")])) == [ord("2")]
    assert len(compiles) == 1


@pytest.mark.parametrize("source", [grammar("json", TREE), grammar("regex", "(ab|é){2,9}x")], ids=["json", "regex"])
def test_a_guide_that_drafts_have_led_astray_gives_the_same_masks(source):
    for seed in range(4):
        chance, answer = random.Random(seed), TOY.walk(source, seed)[:40]
        straight, straying = TOY.grammars.guide(source), TOY.grammars.guide(source)
        for count in range(len(answer) + 1):
            path = answer[:count]
            while len(path) < count + 4 and (options := set(allowed(straying.mask(path))) - {TOY.eos}):
                path.append(chance.choice(sorted(options)))
            with suppress(GrammarError):
                straying.mask([*path, TOY.pad] if count % 5 == 4 else path)
            assert straying.mask(answer[:count]) == straight.mask(answer[:count])


def test_a_guide_starts_over_if_its_grammar_cannot_go_back():
    source = 'start: text "!"\ntext[max_tokens=9]: /a*|ab*/'
    straying = TOY.grammars.guide(source)
    straying.mask(TOY.encode("aaa"))
    assert straying.mask(TOY.encode("ab")) == TOY.grammars.guide(source).mask(TOY.encode("ab"))
