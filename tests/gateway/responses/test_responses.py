import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.calls import call
from tests.gateway.scripted import CALL_CLOSING, CALL_OPENING, KEYS, saying
from tests.protocols import CITY, bystander, responses

HI = [{"role": "user", "content": "Hi"}]
ASKING = "What is the weather in Paris?"
WEATHER, TIME = (
    {"type": "function", "name": name, "description": f"The {name} in a city.", "parameters": CITY, "strict": True}
    for name in ("weather", "time")
)
ADD = {"type": "function", "name": "add"}
LOGPROBS = ["message.output_text.logprobs"]
# A random model samples the same twenty tokens only from the same prompt.
SAMPLED = {"temperature": 1, "seed": 3, "ignore_eos": True}


def api(server):
    return responses(server, api_key=KEYS[0])


def create(server, input="Hi", extra_body=None, **fields):
    defaults = {"model": server.model, "temperature": 0, "max_output_tokens": 60}
    return api(server).create(**defaults | fields, input=input, extra_body=extra_body)


def streamed(server, input="Hi", extra_body=None, **fields):
    """Checks that the events build just what the last of them holds."""
    defaults = {"model": server.model, "temperature": 0, "max_output_tokens": 60}
    with api(server).stream(**defaults | fields, input=input, extra_body=extra_body) as stream:
        events = list(stream)
    response = events[-1].response
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item.id for event in events if event.type == "response.output_item.done"] == [
        item.id for item in response.output
    ]
    for item in response.output:
        pieces = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        whole = item.content[0].text if hasattr(item, "content") else getattr(item, "arguments", None) or item.input
        assert "".join(pieces) == whole
    return response


def assert_same_prompt(server, fields, messages, **chat):
    response = create(server, max_output_tokens=20, extra_body=SAMPLED, **fields)
    completion = server.client(api_key=KEYS[0]).chat.completions.create(
        model=server.model, max_tokens=20, messages=messages, extra_body=SAMPLED | chat
    )
    assert response.output_text == completion.choices[0].message.content != ""
    assert response.usage.input_tokens == completion.usage.prompt_tokens


both_ways = pytest.mark.parametrize("ask", [create, streamed])


@both_ways
def test_a_response_is_the_answer_that_a_chat_gets(real_server, ask):
    shared = {"temperature": 0.8, "top_logprobs": 2, "extra_body": {"seed": 5}}
    response = ask(real_server, instructions="Be brief.", include=LOGPROBS, metadata={"run": "7"}, **shared)
    chat = real_server.client().chat.completions.create(
        model=real_server.model, messages=[{"role": "system", "content": "Be brief."}, *HI], logprobs=True, **shared
    )
    assert (response.status, response.metadata) == ("completed", {"run": "7"})
    assert response.output_text == chat.choices[0].message.content
    assert response.usage.total_tokens == chat.usage.total_tokens
    *said, _end_of_turn = chat.choices[0].logprobs.model_dump()["content"]
    assert [entry.model_dump() for entry in response.output[0].content[0].logprobs] == said


@both_ways
def test_an_answer_that_runs_out_of_tokens_is_incomplete(tiny_server, ask):
    response = ask(tiny_server, max_output_tokens=3)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.output[0].status, response.usage.output_tokens) == ("incomplete", 3)


def test_a_salt_keeps_caches_apart(tiny_server):
    usages = [create(tiny_server, "Salted. " * 20, {"cache_salt": salt}).usage for salt in ("a", "b", "", "a")]
    total = api(tiny_server).input_tokens.count(input="Salted. " * 20).input_tokens
    assert [usage.input_tokens_details.cached_tokens for usage in usages] == [0, 0, 0, (total - 1) // 16 * 16]
    assert {usage.input_tokens for usage in usages} == {total}


def test_truncation_keeps_the_end_of_a_prompt_that_is_too_long(tiny_server):
    assert create(tiny_server, "#" * 3000, truncation="auto", max_output_tokens=8).usage.input_tokens == 2040


@both_ways
def test_a_tool_loop_runs_end_to_end(real_server, ask):
    first = ask(real_server, ASKING, tools=[WEATHER, TIME], tool_choice="required", parallel_tool_calls=False)
    (called,) = first.output
    assert json.loads(called.arguments) in ({"city": "Paris"}, {"city": "Oslo"})
    result = {"type": "function_call_output", "call_id": called.call_id, "output": "Sunny, 21 C"}
    fields = {"tools": [WEATHER, TIME], "tool_choice": "none", "max_output_tokens": 6}
    chained = ask(real_server, [result], previous_response_id=first.id, **fields)
    replayed = ask(real_server, [{"role": "user", "content": ASKING}, called, result], **fields)
    assert chained.output_text == replayed.output_text != ""
    assert chained.usage.total_tokens == replayed.usage.total_tokens


@pytest.mark.parametrize(
    ("tool_choice", "expected"),
    [
        ({"type": "function", "name": "time"}, ("time", "clock")),
        ({"type": "allowed_tools", "mode": "required", "tools": [WEATHER]}, ("weather", None)),
    ],
)
def test_codexs_functions_stay_callable_and_come_back_under_their_namespace(real_server, tool_choice, expected):
    tools = [
        WEATHER,
        {"type": "web_search"},
        {"type": "namespace", "name": "clock", "description": "", "tools": [TIME]},
    ]
    fields = {"parallel_tool_calls": False, "store": False, "include": ["reasoning.encrypted_content"]}
    (called,) = streamed(real_server, ASKING, tools=tools, tool_choice=tool_choice, **fields).output
    assert (called.type, called.name, called.namespace) == ("function_call", *expected)


def test_a_custom_tool_gets_the_string_that_a_function_of_one_string_would(real_server):
    def call_of(**kind):
        tool = {"name": "shell", "description": "Runs a shell command.", **kind}
        choice = {"type": tool["type"], "name": "shell"}
        (called,) = streamed(real_server, "Run the command: ls", tools=[tool], tool_choice=choice).output
        return called

    one_string = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    custom, function = call_of(type="custom"), call_of(type="function", parameters=one_string, strict=True)
    assert (custom.type, custom.name, custom.status) == ("custom_tool_call", "shell", "completed")
    assert custom.input == json.loads(function.arguments)["input"] != ""


def test_a_history_of_codexs_calls_is_the_chat_that_it_means(tiny_server):
    items = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Be careful."}]},
        *HI,
        {"role": "assistant", "content": "Looking."},
        {"type": "function_call", "call_id": "1", "namespace": "mcp__clock__", "name": "time", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": '+ "a"\n'},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "Nine"}]},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "Done"},
    ]
    calls = [
        {"id": "1", "function": {"name": "mcp__clock__time", "arguments": "{}"}},
        {"id": "2", "function": {"name": "patch", "arguments": json.dumps({"input": '+ "a"\n'})}},
    ]
    messages = [
        {"role": "system", "content": "Be careful."},
        *HI,
        {"role": "assistant", "content": "Looking.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "Nine"},
        {"role": "tool", "tool_call_id": "2", "content": "Done"},
    ]
    assert_same_prompt(tiny_server, {"input": items}, messages)


@pytest.mark.parametrize("extras", [{}, {"id": "msg_1", "status": "completed"}, {"id": None, "status": None}])
def test_langchains_replay_of_an_answer_is_the_chat_that_it_means(tiny_server, extras):
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello"}], **extras}
    assert_same_prompt(tiny_server, {"input": [*HI, said, *HI]}, [*HI, {"role": "assistant", "content": "Hello"}, *HI])


def test_the_sdk_parses_a_structured_answer(real_server):
    class Place(pydantic.BaseModel):
        city: Literal["Paris", "Oslo"]

    assert isinstance(api(real_server).parse(input=ASKING, text_format=Place, temperature=0).output_parsed, Place)


@both_ways
def test_reasoning_text_and_a_call_are_items_in_order(scripted_server, ask):
    script = saying("Hmm,", " well.", "</think>", "Forty", "-two", CALL_OPENING, CALL_CLOSING)
    response = ask(scripted_server, tools=[ADD], include=LOGPROBS, extra_body=script)
    reasoning, message, called = response.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Hmm, well.", "Forty-two")
    assert [entry.token for entry in message.content[0].logprobs] == ["Forty", "-two"]
    assert (called.name, json.loads(called.arguments)) == ("add", {"a": 17})
    assert response.usage.output_tokens_details.reasoning_tokens == 2


def test_an_effort_of_none_turns_reasoning_off(scripted_server):
    for effort, kind in [("none", "message"), ("low", "reasoning")]:
        response = create(scripted_server, reasoning={"effort": effort}, extra_body=saying("Hmm,"))
        assert [item.type for item in response.output] == [kind]


def test_an_earlier_answer_is_the_same_prompt_chained_replayed_or_referred_to(scripted_server):
    first = create(scripted_server, instructions="Not carried over.", extra_body=saying("Hmm,", "</think>", "Forty"))
    messages = [*HI, {"role": "assistant", "reasoning": "Hmm,", "content": "Forty"}, *HI]
    references = [{"type": "item_reference", "id": first.output[0].id}, {"id": first.output[1].id}]
    for fields in (
        {"previous_response_id": first.id},
        {"input": [*HI, *first.output, *HI]},
        {"input": [*HI, *references, *HI]},
    ):
        assert_same_prompt(
            scripted_server, fields | {"reasoning": {"effort": "none"}}, messages, reasoning_effort="none"
        )


def test_a_stored_response_can_be_read_listed_and_deleted(scripted_server):
    first = create(scripted_server, "One", saying("Hmm,", "</think>", "Forty"))
    second = create(scripted_server, "Two", previous_response_id=first.id, max_output_tokens=1)
    client = api(scripted_server)
    assert client.retrieve(second.id) == second
    items = list(client.input_items.list(second.id, limit=1, order="asc"))
    assert [item.content[0].text for item in items] == ["One", "Hmm,", "Forty", "Two"]
    assert list(client.input_items.list(second.id)) == items[::-1]
    client.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        client.retrieve(first.id)
    with pytest.raises(openai.BadRequestError, check=lambda error: error.code == "previous_response_not_found"):
        create(scripted_server, previous_response_id=second.id)


def test_a_response_is_stored_only_if_asked_and_only_for_its_own_key(scripted_server):
    with pytest.raises(openai.NotFoundError):
        api(scripted_server).retrieve(create(scripted_server, store=False).id)
    mine, other = create(scripted_server), responses(scripted_server, api_key=KEYS[1])
    for attempt in (other.retrieve, other.delete, other.input_items.list):
        with pytest.raises(openai.NotFoundError):
            attempt(mine.id)
    with pytest.raises(openai.NotFoundError):
        other.create(input=[{"id": mine.output[0].id}])
    with pytest.raises(openai.BadRequestError, check=lambda error: error.code == "previous_response_not_found"):
        other.create(input="Hi", previous_response_id=mine.id)
    assert api(scripted_server).retrieve(mine.id) == mine


def test_half_an_emoji_is_read_as_a_replacement_character(tiny_server):
    response = call(tiny_server, "/v1/responses", {"input": "cut \ud83c here", "max_output_tokens": 1}).json
    assert api(tiny_server).input_items.list(response["id"]).data[0].content[0].text == "cut \ufffd here"


BAD = [
    ({"input": None}, "input", "empty"),
    ({"input": 7}, "input", "array"),
    ({"input": [7]}, "input", "object"),
    ({"input": [{"role": "user"}]}, "input", "content"),
    ({"input": [{"type": "computer_call"}]}, "input", "computer_call"),
    ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input", "input_image"),
    ({"input": "#" * 3000}, "input", "maximum context length"),
    ({"max_output_tokens": 0}, "max_output_tokens", ">= 1"),
    ({"max_output_tokens": 5000}, "max_output_tokens", "maximum context length"),
    ({"previous_response_id": "resp_gone"}, "previous_response_id", "resp_gone"),
    ({"tools": [{"type": "function", "function": {"name": "add"}}]}, "tools", "name"),
    ({"tools": [ADD, ADD]}, "tools", "more than one"),
    ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice", "no tools"),
    ({"tools": [ADD], "tool_choice": {"type": "web_search"}}, "tool_choice", "web_search"),
    ({"tools": [ADD], "tool_choice": {"type": "function", "name": "sub"}}, "tool_choice", "sub"),
    ({"text": {"format": {"type": "json_schema"}}}, "text", "schema"),
    ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, None, "colour"),
    ({"metadata": {"a": 1}}, "metadata", "str"),
    *[({name: value}, name, "not supported") for name, value in [("background", True), ("conversation", "conv_1")]],
    ({"prompt": {"id": "pmpt_1"}}, "prompt", "not supported"),
]


def test_bad_input_is_refused_before_a_stream_opens_and_harms_no_one(tiny_server):
    with bystander(tiny_server):
        for change, param, word in BAD:
            reply = call(tiny_server, "/v1/responses", {"input": "Hi", "stream": True} | change)
            assert reply.status == 400, change
            assert word in reply.json["error"]["message"]
            assert param is None or reply.json["error"]["param"] == param
        for path, status in [("", 400), ("/%ff", 404), ("/x?stream=true", 400), ("/x/input_items?limit=0", 400)]:
            assert call(tiny_server, f"/v1/responses{path}").status == status
