import json

import pytest

from tests.calls import call, complete

HI = [{"role": "user", "content": "Hi"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": f"The {name} in a city.", "parameters": CITY, "strict": True},
    }
    for name in ("weather", "time")
]
ASKING = [{"role": "user", "content": "What is the weather in Paris?"}]


def create(server, **fields):
    defaults = {"model": server.model, "messages": HI, "temperature": 0, "max_tokens": 60}
    return server.client().chat.completions.create(**defaults | fields)


def streamed(server, **fields):
    """As the SDK itself puts a stream together."""
    defaults = {"model": server.model, "messages": HI, "temperature": 0, "max_tokens": 60}
    with server.client().chat.completions.stream(**defaults | fields) as stream:
        return stream.get_final_completion()


def prompt_text(server, **body):
    reply = call(server, "/tokenize", body)
    assert reply.status == 200, reply.text
    return call(server, "/detokenize", {"tokens": reply.json["tokens"]}).json["prompt"]


def test_a_chat_is_the_same_streamed_whole_or_as_a_completion_of_its_prompt(real_server):
    fields = {"temperature": 0.8, "seed": 5, "logprobs": True, "top_logprobs": 2}
    whole = create(real_server, **fields)
    stream = streamed(real_server, **fields, stream_options={"include_usage": True})
    plain = complete(
        real_server, prompt=prompt_text(real_server, messages=HI), temperature=0.8, seed=5, max_tokens=60, logprobs=0
    )
    choice = whole.choices[0]
    assert choice.message.content == stream.choices[0].message.content == plain["text"] != ""
    assert choice.finish_reason == stream.choices[0].finish_reason == plain["finish_reason"] == "stop"
    assert choice.logprobs.model_dump() == stream.choices[0].logprobs.model_dump()
    assert [entry.logprob for entry in choice.logprobs.content] == plain["logprobs"]["token_logprobs"]
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}
    assert whole.usage.total_tokens == stream.usage.total_tokens


def test_n_choices_stream_side_by_side(real_server):
    fields = {"n": 3, "temperature": 1.5, "seed": 1, "max_tokens": 6}
    texts = [choice.message.content for choice in create(real_server, **fields).choices]
    pieces = [chunk.choices[0] for chunk in create(real_server, stream=True, **fields)]
    assert ["".join(piece.delta.content for piece in pieces if piece.index == index) for index in range(3)] == texts
    assert len(set(texts)) > 1


def test_content_as_a_string_or_as_parts_is_the_same_prompt(real_server):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert prompt_text(real_server, messages=parts) == prompt_text(real_server, messages=HI)


def test_the_last_message_can_be_continued_and_echoed(real_server):
    messages = [*HI, {"role": "assistant", "content": "Good"}]
    assert prompt_text(real_server, messages=messages, continue_final_message=True).endswith("assistant\nGood")
    rest, echoed = (
        create(real_server, messages=messages, max_tokens=3, extra_body={"continue_final_message": True, "echo": echo})
        for echo in (False, True)
    )
    assert echoed.choices[0].message.content == "Good" + rest.choices[0].message.content


def test_prompt_logprobs_and_ids_stand_beside_the_choices(tiny_server):
    reply = create(tiny_server, max_tokens=1, extra_body={"prompt_logprobs": 0, "return_token_ids": True})
    assert [int(*position) for position in reply.prompt_logprobs[1:]] == reply.prompt_token_ids[1:]


def test_a_history_of_calls_is_one_prompt_however_its_empty_content_is_written(real_server):
    called = {
        "role": "assistant",
        "tool_calls": [{"id": "1", "type": "function", "function": {"name": "time", "arguments": '{"city": "Oslo"}'}}],
    }
    result = {"role": "tool", "tool_call_id": "1", "content": "half past nine"}
    (prompt,) = {
        prompt_text(real_server, messages=[*ASKING, called | content, result], tools=TOOLS)
        for content in ({}, {"content": None}, {"content": ""})
    }
    assert "None" not in prompt
    assert prompt.index('{"city": "Oslo"}') < prompt.index("half past nine")


@pytest.mark.parametrize("ask", [create, streamed])
def test_a_tool_loop_runs_end_to_end(real_server, ask):
    choice = ask(real_server, messages=ASKING, tools=TOOLS, tool_choice="required", parallel_tool_calls=False).choices[
        0
    ]
    (tool_call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", None)
    assert json.loads(tool_call.function.arguments) in ({"city": "Paris"}, {"city": "Oslo"})
    history = [*ASKING, choice.message, {"role": "tool", "tool_call_id": tool_call.id, "content": "Sunny, 21 C"}]
    answer = create(real_server, messages=history, tools=TOOLS, tool_choice="none", max_tokens=12).choices[0]
    assert answer.message.content
    assert not answer.message.tool_calls


@pytest.mark.parametrize(
    "tool_choice",
    [
        {"type": "function", "function": {"name": "time"}},
        {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
    ],
)
def test_the_tool_that_is_chosen_is_called_though_another_fits(real_server, tool_choice):
    message = create(real_server, messages=ASKING, tools=TOOLS, tool_choice=tool_choice).choices[0].message
    assert {tool_call.function.name for tool_call in message.tool_calls} == {"time"}


def test_the_older_functions_get_the_older_answer(real_server):
    functions = [tool["function"] for tool in TOOLS]
    choice = create(real_server, messages=ASKING, functions=functions, function_call={"name": "time"}).choices[0]
    assert (choice.finish_reason, choice.message.function_call.name) == ("function_call", "time")
    assert "city" in json.loads(choice.message.function_call.arguments)


def test_half_an_emoji_is_read_as_a_replacement_character(tiny_server):
    body = rb'{"messages": [{"role": "user", "content": "cut \ud83c here"}], "max_tokens": 1, "return_token_ids": true}'
    ids = call(tiny_server, "/v1/chat/completions", body).json["prompt_token_ids"]
    assert "cut \ufffd here" in call(tiny_server, "/detokenize", {"tokens": ids}).json["prompt"]
