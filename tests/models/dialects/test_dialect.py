import copy
import json

import msgspec
import pytest
from jinja2 import Environment

from greenroom.messages.structure import Constraint, Reading, Toolset
from greenroom.models.dialects import Dialect, markers
from greenroom.models.errors import ModelError
from greenroom.models.grammar import GrammarError
from tests.models.dialects.families import ADD, FAMILIES, NOW, PLAIN, Answer, dialect_of, read, reading_of


def message(role, text=None, **fields):
    return {"role": role, "content": [] if text is None else [{"type": "text", "text": text}], **fields}


def call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


HISTORY = [
    message("system", "Be brief."),
    message("user", "Go."),
    message(
        "assistant",
        "On it.",
        reasoning_content="Two calls.",
        tool_calls=[call("call_1", "add", {"a": "seven"}), call("call_2", "now", "{broken")],
    ),
    message("tool", "noon", tool_call_id="call_2"),
    message("tool", "fourteen", tool_call_id="call_1"),
    message("system", "Be kind."),
    message("assistant", "Done.", tool_calls=[]),
]


def render(template, messages, toolset, **overrides):
    messages, tools = Dialect.detect(template, {}, **overrides).prepare(messages, toolset)
    flat = [{**each, "content": "\n".join(part["text"] for part in each["content"])} for each in messages]
    return Environment().from_string(template).render(messages=flat, tools=tools, raise_exception=pytest.fail)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_known_by_its_template(name):
    assert reading_of(name).calls == name


@pytest.mark.parametrize("name", FAMILIES)
def test_each_familys_template_takes_a_history_of_parallel_calls_and_shows_all_of_it(name):
    before = copy.deepcopy(HISTORY)
    prompt = render(FAMILIES[name].template, HISTORY, Toolset((ADD, NOW)))
    for text in ["Be brief.", "Adds.", "Go.", "On it.", "seven", "{broken", "noon", "fourteen", "Be kind.", "Done."]:
        assert prompt.count(text) == 1, text
    assert "None" not in prompt
    assert before == HISTORY


def test_where_a_turn_holds_one_call_each_is_followed_by_its_own_result():
    messages, _ = dialect_of("openai").prepare(HISTORY, Toolset())
    steps = [each.get("tool_call_id") or each["tool_calls"][0]["id"] for each in messages[2:6]]
    assert steps == ["call_1", "call_1", "call_2", "call_2"]
    assert messages[2]["thinking"] == "Two calls.\n\nOn it."


def test_mistrals_short_ids_still_pair_calls_with_results():
    messages, _ = dialect_of("mistral").prepare(HISTORY, Toolset())
    first, second = (each["id"] for each in messages[2]["tool_calls"])
    assert first != second
    assert [messages[3]["tool_call_id"], messages[4]["tool_call_id"]] == [second, first]


def test_a_template_with_no_tools_gets_them_in_the_system_prompt_and_calls_as_text():
    prompt = render(PLAIN, HISTORY, Toolset((ADD,)))
    system, rest = prompt.split("(user)Go.")
    assert system.startswith("(system)Be brief.\n\n")
    assert json.dumps(ADD.parameters) in system
    assert rest.startswith('(assistant)On it.\n<tool_call>\n{"name": "add", "arguments": {"a": "seven"}}\n</tool_call>')
    assert "(user)<tool_response>\nnoon\n</tool_response>\n<tool_response>\nfourteen\n</tool_response>\nUse" in rest
    assert render(PLAIN, HISTORY, Toolset()) == f"(system)Be brief.(user)Go.{rest}"


def test_an_assistant_with_empty_content_renders_as_one_with_none():
    calls = [call("1", "now", {})]
    prompts = {render(PLAIN, [message("assistant", text, tool_calls=calls)], Toolset()) for text in (None, "")}
    assert prompts == {'(assistant)<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'}


def test_a_template_with_no_system_role_gets_the_tools_in_the_first_user_message():
    template = "{% if messages[0].role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}"
    prompt = render(template + PLAIN, [message("user", "Go.")], Toolset((ADD,)))
    assert prompt.count("(user)") == 1
    assert prompt.index("Adds.") < prompt.index("Go.")


def test_a_template_whose_format_is_unknown_gets_the_default_and_none_of_its_own():
    template = "{% if tools %}OWN{% endif %}{# tool_calls <tool_call><arg_key> #}" + PLAIN
    prompt = render(template, HISTORY, Toolset((ADD,)))
    assert "OWN" not in prompt
    assert "<tool_response>" in prompt


def test_the_word_tools_in_a_default_system_prompt_is_no_sign_of_support():
    template = "{% set intro = 'You have no tools.' %}{{ intro }}" + PLAIN
    assert "Adds." in render(template, [message("user", "Go.")], Toolset((ADD,)), tool_parser="hermes")


def test_a_plain_chat_is_left_alone():
    dialect, messages = Dialect.detect(PLAIN, {}), [message("user", "Go.")]
    for toolset in (Toolset(), Toolset((ADD,), "none")):
        assert dialect.prepare(messages, toolset) == (messages, None)
        assert dialect.plan("Go.", toolset, None) == (None, None)


def test_tools_that_are_not_strict_need_no_grammar():
    reading, grammar = Dialect.detect(PLAIN, {}).plan("Go.", Toolset((ADD,)), None)
    assert grammar is None
    assert markers(reading) == {"<tool_call>", "</tool_call>"}
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(reading), type=Reading) == reading


def test_reasoning_is_known_by_the_template_or_by_the_tokens():
    def thought(text, template=PLAIN, tokens=(), **overrides):
        reading, _ = Dialect.detect(template, dict.fromkeys(tokens, 1), **overrides).plan("", Toolset(), None)
        return read(reading, text).thought

    assert thought("<think>a</think>", PLAIN + "{# split at </think> #}") == "a"
    assert thought("[THINK]a[/THINK]", tokens=["[THINK]", "[/THINK]"]) == "a"
    assert thought("<think>a</think>", reasoning_parser="qwen3") == "a"
    assert thought("<think>a</think>") == ""
    assert thought("<think>a</think>", tokens=["<think>"], reasoning_parser="none") == ""


def test_flags_take_vllms_names_and_the_template_picks_among_mistrals_forms():
    def chosen(template, name):
        return Dialect.detect(template, {}, tool_parser=name).plan("", Toolset((ADD,)), None)[0].calls

    assert chosen(FAMILIES["hermes"].template, "qwen3_xml") == "qwen3_coder"
    assert chosen(FAMILIES["mistral_args"].template, "mistral") == "mistral_args"
    assert chosen(PLAIN, "mistral") == "mistral"
    assert "[TOOL_CALLS]" in render(PLAIN, [message("user", "Go.")], Toolset((ADD,)), tool_parser="mistral")


def test_with_no_tool_parser_calls_stay_in_the_content_and_cannot_be_demanded():
    dialect = Dialect.detect(FAMILIES["hermes"].template, {}, tool_parser="none")
    assert dialect.prepare([], Toolset((ADD,)))[1][0]["function"]["name"] == "add"
    assert dialect.plan("", Toolset((ADD,)), None) == (None, None)
    with pytest.raises(GrammarError, match="--tool-call-parser none"):
        dialect.plan("", Toolset((ADD,), "required"), None)


def test_harmony_with_no_tools_still_sheds_its_markup():
    reading = reading_of("openai", tools=(), constraint=Constraint("json_object"))
    text = '<|channel|>analysis<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>{"a": "<|end|>"}'
    assert read(reading, text) == Answer('{"a": "<|end|>"}', (), "So.")


@pytest.mark.parametrize(("flag", "known"), [("tool_parser", "llama3_json"), ("reasoning_parser", "deepseek_r1")])
def test_an_unknown_parser_is_refused_with_the_known_ones(flag, known):
    with pytest.raises(ModelError, match=f"'klingon' is unknown.*{known}"):
        Dialect.detect(PLAIN, {}, **{flag: "klingon"})
