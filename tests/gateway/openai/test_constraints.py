import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest

from tests.calls import NEWLINE, SPACE, call, complete, force

ASKING = [{"role": "user", "content": "Describe a pet."}]
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"], "additionalProperties": False}


def chat(server, **body):
    reply = call(server, "/v1/chat/completions", {"messages": ASKING, "max_tokens": 300, "temperature": 0, **body})
    assert reply.status == 200, reply.text
    return [(choice["message"]["content"], choice["finish_reason"]) for choice in reply.json["choices"]]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def test_the_sdk_parses_an_answer_into_its_model(real_server):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        age: int = pydantic.Field(ge=1, le=20)

    reply = real_server.client().chat.completions.parse(
        model=real_server.model, messages=ASKING, response_format=Pet, seed=1
    )
    assert isinstance(reply.choices[0].message.parsed, Pet)


def test_a_model_that_wants_only_whitespace_still_ends_at_the_closing_brace(real_server):
    ((text, reason),) = chat(real_server, response_format=schema_format(FLAG), logit_bias=force(NEWLINE, SPACE))
    jsonschema.validate(json.loads(text), FLAG)
    assert (text[-1], reason) == ("}", "stop")


def test_json_object_ends_at_the_closing_brace_even_with_ignore_eos(real_server):
    brace = call(real_server, "/tokenize", {"prompt": "}"}).json["tokens"]
    ((text, reason),) = chat(
        real_server, response_format={"type": "json_object"}, logit_bias=force(*brace), ignore_eos=True
    )
    assert (type(json.loads(text)), text[-1], reason) == (dict, "}", "stop")


def test_every_answer_of_a_random_model_that_stops_is_valid(tiny_server):
    item = {"anyOf": [FLAG, {"type": "string", "maxLength": 4}, {"type": "integer", "minimum": -5, "maximum": 500}]}
    schema = {"type": "array", "items": item, "minItems": 1, "maxItems": 3}
    answers = chat(tiny_server, response_format=schema_format(schema), temperature=1.5, n=32, seed=0)
    assert {reason for _, reason in answers} == {"stop"}
    for text, _ in answers:
        jsonschema.validate(json.loads(text), schema)
    assert len(set(answers)) > 16


@pytest.mark.parametrize("older", [False, True])
@pytest.mark.parametrize(
    ("kind", "spec", "pattern"),
    [
        ("regex", r"\d{3}-[a-f]{2}", r"\d{3}-[a-f]{2}"),
        ("choice", ["yes.", "n(o"], r"yes\.|n\(o"),
        ("grammar", 'root ::= "SELECT " ("a" | "b") ";"', "SELECT [ab];"),
        ("grammar", 'start: "x" DIGIT DIGIT\nDIGIT: /[0-9]/', r"x\d\d"),
        ("json", json.dumps({"enum": [12, "é"]}), '12|"é"'),
    ],
)
def test_each_kind_of_constraint_holds_on_both_endpoints(tiny_server, older, kind, spec, pattern):
    fields = {f"guided_{kind}": spec} if older else {"structured_outputs": {kind: spec}}
    choice = complete(tiny_server, prompt="Hi", max_tokens=50, **fields)
    for text, reason in [*chat(tiny_server, **fields), (choice["text"], choice["finish_reason"])]:
        assert re.fullmatch(pattern, text)
        assert reason == "stop"


def test_a_structural_tag_holds_once_its_trigger_is_written(tiny_server):
    (trigger,) = call(tiny_server, "/tokenize", {"prompt": "@"}).json["tokens"]
    tag = {"type": "structural_tag", "structures": [{"begin": "@flag=", "schema": FLAG, "end": ";"}], "triggers": ["@"]}
    ((text, _),) = chat(tiny_server, response_format=tag, logit_bias=force(trigger), max_tokens=100)
    jsonschema.validate(json.loads(re.match("@flag=(.*?);", text, re.DOTALL)[1]), FLAG)
