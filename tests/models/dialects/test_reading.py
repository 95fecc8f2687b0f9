import json

import pytest

from greenroom.messages.structure import Tool
from greenroom.models.dialects import Reader, markers
from greenroom.models.dialects.arguments import decoded
from greenroom.models.dialects.deepseek import BEGIN, END, LIST_BEGIN, LIST_END, SEPARATOR
from tests.models.dialects.families import FAMILIES, Answer, dialect_of, join, read, read_every_way, reading_of

ARGS = '{"a":"}","b":{"c":[2]}}'
ADD_CALL, NOW_CALL = ("add", ARGS), ("now", "{}")
ANALYSIS = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"

ANSWERS = [
    ("hermes", f'<tool_call>{{"name":"add","arguments":{ARGS}}}</tool_call>', Answer("", (ADD_CALL,))),
    ("hermes", '<tool_call>{"name":"now","arguments":{}}</tool_call>', Answer("", (NOW_CALL,))),
    (
        "hermes",
        f'Wait.\n<tool_call>\n{{"arguments": {ARGS}, "name": "add"}}\n</tool_call>\n<tool_call>{{"name": "now"}}',
        Answer("Wait.", (ADD_CALL, NOW_CALL)),
    ),
    ("hermes", f'<tool_call>{{"name":"add","arguments":{json.dumps(ARGS)}}}</tool_c', Answer("", (ADD_CALL,))),
    ("hermes", 'A <tool_call>{"name":"now","arguments":null}}</tool_call> B', Answer("A  B", (NOW_CALL,))),
    ("hermes", f'<tool_call>{{"name":"add","arguments":{ARGS}</tool_call>', Answer("", (ADD_CALL,))),
    ("hermes", "  1 < 2, <b>so</b> <tool \n", Answer("  1 < 2, <b>so</b> <tool \n")),
    ("hermes", '<tool_call>\nI can\'t.\n</tool_call><tool_call>{"x": 1}</tool_call>', Answer('I can\'t.\n{"x": 1}')),
    ("hermes", '<tool_call>{"name": "ad', Answer('{"name": "ad')),
    ("hermes", '<tool_call>{"name": "add", "arguments": {"a": "cu', Answer("", (("add", '{"a": "cu'),))),
    ("hermes", '<tool_call>{"name": "add", "arguments": ', Answer("", (("add", ""),))),
    ("llama3_json", f'{{"name": "add", "parameters": {ARGS}}}', Answer("", (ADD_CALL,))),
    (
        "llama3_json",
        f'\n{{"type": "function", "name": "add", "parameters": {ARGS}}}; {{"name": "now", "arguments": {{}}}}',
        Answer("", (ADD_CALL, NOW_CALL)),
    ),
    ("hermes", '<tool_call>[{"name": "now"}, {"name": "now"}]</tool_call>', Answer("", (NOW_CALL, NOW_CALL))),
    ("llama3_json", 'Sure. <|python_tag|>{"name": "now"}', Answer("Sure.", (NOW_CALL,))),
    ("llama3_json", "<|python_tag|>print(1)", Answer("print(1)")),
    ("llama3_json", '{"name": "Bob", "parameters": {}}\n', Answer('{"name": "Bob", "parameters": {}}\n')),
    ("llama3_json", '{"name": "add", "age": 3}', Answer('{"name": "add", "age": 3}')),
    (
        "mistral",
        f'[TOOL_CALLS] [{{"name": "add", "arguments": {ARGS}, "id": "a1b2c3d4e"}}, {{"name": "now"}}]',
        Answer("", (ADD_CALL, NOW_CALL)),
    ),
    ("mistral", "Usage: run [ARGS] [TOOL]", Answer("Usage: run [ARGS] [TOOL]")),
    (
        "mistral_args",
        f"On it.[TOOL_CALLS]add[ARGS]{ARGS}[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS][TOOL_CALLS]now{{}}",
        Answer("On it.", (ADD_CALL, NOW_CALL, NOW_CALL)),
    ),
    ("mistral_args", "[TOOL_CALLS]no such thing", Answer("no such thing")),
    (
        "deepseek_v3",
        f"Yes.{LIST_BEGIN}{BEGIN}function{SEPARATOR}add\n```json\n{ARGS}\n```{END}\n"
        f"{BEGIN}function{SEPARATOR}now\n```json\n```{END}{LIST_END}",
        Answer("Yes.", (ADD_CALL, NOW_CALL)),
    ),
    (
        "deepseek_v31",
        f"{LIST_BEGIN}{BEGIN}add{SEPARATOR}{ARGS}{END}{BEGIN}function{SEPARATOR}{END}{LIST_END}",
        Answer("", (ADD_CALL, ("function", "{}"))),
    ),
    (
        "qwen3_coder",
        "Go.\n\n<tool_call>\n<function=add>\n<parameter=a>\n 12\n\n</parameter>\n<parameter=b>\n{'c': [2]}\n"
        "</parameter>\n<parameter=n>\n12\n</parameter>\n</function>\n</tool_call>\n<function=now>\n</function>\n</tool_call>",
        Answer("Go.", (("add", '{"a": " 12\\n", "b": {"c": [2]}, "n": 12}'), NOW_CALL)),
    ),
    (
        "qwen3_coder",
        "<tool_call>\n<function=add>\n<parameter=a>\nx\n</function>\n</tool_call>",
        Answer("", (("add", '{"a": "x"}'),)),
    ),
    ("qwen3_coder", "<tool_call>\n<function=add>\n<parameter=a>\ncu", Answer("", (("add", '{"a": "cu'),))),
    (
        "qwen3_coder",
        "<tool_call>\n<function=add>\nSo:\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>",
        Answer("So:", (("add", '{"n": 1}'),)),
    ),
    ("qwen3_coder", "Write <function=f> there.", Answer("Write <function=f> there.")),
    ("openai", f"{ANALYSIS}<|channel|>final<|message|>Four.<|return|>", Answer("Four.", (), "Hmm.")),
    (
        "openai",
        f"{ANALYSIS}<|channel|>commentary<|message|>A plan.<|end|><|start|>assistant"
        f"<|channel|>commentary to=functions.add <|constrain|>json<|message|>{ARGS}",
        Answer("A plan.", (ADD_CALL,), "Hmm."),
    ),
    ("openai", " to=functions.now<|channel|>commentary json<|message|><|call|>", Answer("", (NOW_CALL,))),
    ("openai", f"{ANALYSIS}<|channel|>fin", Answer("", (), "Hmm.")),
    ("openai", "No header at all.", Answer("No header at all.")),
    ("openai", "<|channel|>final The message marker is missing.", Answer("The message marker is missing.")),
]


@pytest.mark.parametrize(("name", "text", "answer"), ANSWERS)
def test_an_answer_reads_the_same_under_every_split(name, text, answer):
    assert read_every_way(reading_of(name), text) == answer


@pytest.mark.parametrize(
    ("prompt", "text", "answer"),
    [
        ("", "\n<think>\nOne.\n\nTwo.\n</think>\n\nThree.\n", Answer("Three.\n", (), "One.\n\nTwo.")),
        ("<think>\n", "One.</think>Two </think>", Answer("Two </think>", (), "One.")),
        ("<think>\n", "<think>Cut </thi", Answer("", (), "Cut </thi")),
        ("<think>\n\n</think>\n\n", "<think>No.", Answer("<think>No.")),
        ("", " I <think> so.", Answer(" I <think> so.")),
        ("", "<think>\n\n</think>\n\n", Answer()),
        ("", '<think><tool_call>?</think>\n<tool_call>{"name":"now"}', Answer("", (NOW_CALL,), "<tool_call>?")),
    ],
)
def test_a_think_block_is_reasoning_only_at_the_start_of_the_turn(prompt, text, answer):
    assert read_every_way(reading_of("hermes", thinks=True, prompt=prompt), text) == answer


def test_a_harmony_message_that_the_prompt_began_is_continued():
    prompt = "<|start|>assistant<|channel|>final<|message|>It is"
    assert read_every_way(reading_of("openai", prompt=prompt), " four.") == Answer(" four.")


@pytest.mark.parametrize(
    ("written", "mended"),
    [
        ("{'a': 'it\\'s \"so\"', 'b': [True, None,],}", {"a": 'it\'s "so"', "b": [True, None]}),
        ('{"a": "two\nlines \\d"}', {"a": "two\nlines \\d"}),
        ('{a: 1 "b": 007, "c": NaN, "d":}', {"a": 1, "b": "007", "c": "NaN", "d": None}),
        ('{"a": [1, 2}', {"a": [1, 2]}),
    ],
)
def test_the_usual_slips_in_json_are_mended(written, mended):
    answer = read_every_way(reading_of("hermes"), f'<tool_call>{{"name": "add", "arguments": {written}}}</tool_call>')
    assert [json.loads(arguments) for _, arguments in answer.calls] == [mended]
    assert not answer.content


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"quoted"', '"quoted"'),
        ({"type": "string"}, "a</parameter>", "a</parameter>"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/flag"}, "True", True),
        ({"enum": [1, 2]}, "2", 2),
        ({"type": "number"}, "many", "many"),
        ({"type": "string", "format": "date"}, '"2024-01-02"', "2024-01-02"),
        ({"type": "string", "format": "date"}, "2024-01-02", "2024-01-02"),
        ({"$ref": "#/properties/p"}, "[1] and more", "[1] and more"),
        ({}, "[1]", [1]),
    ],
)
def test_an_xml_parameter_gets_the_type_that_its_schema_gives_it(schema, text, value):
    tool = Tool("f", parameters={"properties": {"p": schema}, "$defs": {"flag": {"type": "boolean"}}})
    call = f"<tool_call>\n<function=f>\n<parameter=p>\n{text}\n</parameter>\n</function>\n</tool_call>"
    ((_, arguments),) = read_every_way(reading_of("qwen3_coder", tools=(tool,)), call).calls
    assert json.loads(arguments) == {"p": value}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_cut_off_anywhere_shows_no_marker_and_never_passes_for_whole(name):
    reading, arguments = reading_of(name), {"a": "text", "b": {"c": [2]}, "n": 12}
    text = dialect_of(name).calls.write([("add", arguments)])
    for cut in range(len(text)):
        answer = read(reading, text[:cut])
        assert not any(marker in answer.content for marker in markers(reading))
        # These two may close a call with an EOS, so one cut before its arguments looks like one that has none.
        if name in ("mistral_args", "openai") and cut <= text.index("{"):
            continue
        assert all(called == "add" and decoded(written) in (..., arguments) for called, written in answer.calls)


@pytest.mark.parametrize("name", FAMILIES)
def test_arguments_stream_before_their_string_ends(name):
    text = dialect_of(name).calls.write([("add", {"a": "one two three"})])
    answer = join(Reader(reading_of(name)).push(text[: text.index(" three")]))
    assert answer.calls == (("add", '{"a": "one two'),)


def test_content_and_reasoning_are_not_held_back():
    reader = Reader(reading_of("hermes", thinks=True))
    assert join(reader.push("<think>\nSo")) == Answer(thought="So")
    assert join(reader.push("</think>Hi <b")) == Answer("Hi <b")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("filler", [" ", "x", "[", "<", "\n</parameter>"])
def test_text_that_is_held_back_is_never_scanned_again(name, filler):
    text = dialect_of(name).calls.write([("add", {"n": 1})])
    for cut in range(0, len(text), 9):
        reader = Reader(reading_of(name, thinks=True))
        for chunk in [text[:cut], *[filler * 20] * 10]:
            reader.push(chunk)
        assert len(reader._scanner._text) < 40 + len(filler) * 20


def test_json_nested_deeper_than_pythons_stack_is_copied():
    arguments = '{"a":' + "[" * 5000 + "]" * 5000 + "}"
    answer = read(reading_of("hermes"), f'<tool_call>{{"name":"add","arguments":{arguments}}}')
    assert answer.calls == (("add", arguments),)
