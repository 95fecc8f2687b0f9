import json
from typing import Literal

import anthropic
import pydantic
import pytest

from tests.calls import CAT, call, force
from tests.gateway.scripted import CALL_CLOSING, CALL_OPENING, KEYS, saying
from tests.protocols import CITY, bystander, claude

HI = [{"role": "user", "content": "Hi"}]
ASKING = [{"role": "user", "content": "What is the weather in Paris?"}]
TOOLS = [{"name": name, "description": f"The {name} in a city.", "input_schema": CITY} for name in ("weather", "time")]
THINKING = {"type": "enabled", "budget_tokens": 1024}
# A random model samples the same twenty tokens only from the same prompt.
SAMPLED = {"temperature": 1, "seed": 3, "ignore_eos": True}


def arguments(server, fields):
    fields = {"model": server.model, "messages": HI, "max_tokens": 60, "temperature": 0} | fields
    known = ("model", "messages", "max_tokens", "system", "tools", "tool_choice", "thinking", "stop_sequences")
    return {name: fields.pop(name) for name in known if name in fields} | {"extra_body": fields}


def create(server, **fields):
    return claude(server, KEYS[0]).messages.create(**arguments(server, fields))


def streamed(server, **fields):
    with claude(server, KEYS[0]).messages.stream(**arguments(server, fields)) as stream:
        return stream.get_final_message()


def assert_same_prompt(server, fields, **chat):
    message = create(server, max_tokens=20, **SAMPLED, **fields)
    completion = server.client(api_key=KEYS[0]).chat.completions.create(
        model=server.model, max_tokens=20, messages=chat.pop("messages"), extra_body=SAMPLED | chat
    )
    assert message.content[0].text == completion.choices[0].message.content
    usage = message.usage
    prompt_tokens = usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens
    assert prompt_tokens == completion.usage.prompt_tokens


both_ways = pytest.mark.parametrize("ask", [create, streamed])


@both_ways
def test_a_message_is_the_answer_that_a_chat_gets(real_server, ask):
    sampling = {"temperature": 0.9, "top_p": 0.9, "seed": 5}
    message = ask(real_server, system="Be brief.", top_k=20, **sampling)
    chat = real_server.client().chat.completions.create(
        model=real_server.model,
        messages=[{"role": "system", "content": "Be brief."}, *HI],
        extra_body={"top_k": 20},
        max_tokens=60,
        **sampling,
    )
    assert [block.text for block in message.content] == [chat.choices[0].message.content]
    assert (message.stop_reason, message.usage.output_tokens) == ("end_turn", chat.usage.completion_tokens)


@both_ways
def test_the_stop_reason_says_what_ended_the_answer(real_server, ask):
    cut = ask(real_server, logit_bias=force(CAT), max_tokens=3)
    assert (cut.content[0].text, cut.stop_reason, cut.stop_sequence) == (" cat cat cat", "max_tokens", None)
    stopped = ask(real_server, logit_bias=force(CAT), stop_sequences=["t cat c"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (" ca", "stop_sequence", "t cat c")


def test_max_tokens_beyond_the_context_is_lowered_to_fit(tiny_server):
    message = create(tiny_server, messages=[{"role": "user", "content": "#" * 2000}], max_tokens=32000, ignore_eos=True)
    usage = message.usage
    assert message.stop_reason == "model_context_window_exceeded"
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.output_tokens == 2048


@both_ways
def test_the_input_counts_add_up_to_the_prompt_and_a_salt_keeps_caches_apart(tiny_server, ask):
    messages = [{"role": "user", "content": f"{ask.__name__} counts " * 20}]
    total = claude(tiny_server).messages.count_tokens(model="tiny", messages=messages).input_tokens
    usages = [ask(tiny_server, messages=messages, max_tokens=1, cache_salt=salt).usage for salt in ("a", "b", "", "a")]
    assert [usage.cache_read_input_tokens for usage in usages] == [0, 0, 0, (total - 1) // 16 * 16]
    assert {usage.input_tokens + usage.cache_read_input_tokens for usage in usages} == {total}


@both_ways
def test_max_tokens_of_zero_only_fills_the_cache(tiny_server, ask):
    messages = [{"role": "user", "content": f"{ask.__name__} warms " * 20}]
    warming = ask(tiny_server, messages=messages, max_tokens=0)
    assert (warming.content, warming.usage.output_tokens, warming.stop_reason) == ([], 0, "max_tokens")
    assert ask(tiny_server, messages=messages, max_tokens=1).usage.input_tokens <= 16


def test_a_last_assistant_turn_is_continued(tiny_server):
    messages = [*HI, {"role": "assistant", "content": "Good"}]
    assert_same_prompt(tiny_server, {"messages": messages}, messages=messages, continue_final_message=True)
    assert_same_prompt(tiny_server, {"messages": [*HI, {"role": "assistant", "content": ""}]}, messages=HI)


def test_what_claude_code_sends_is_the_chat_that_it_means(tiny_server):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    use = {"type": "tool_use", "id": "toolu_1", "name": "time", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [text("No clock")], "is_error": True}
    fields = {
        "system": [text("x-anthropic-billing-header: cc_version=2; cch=1f3a;"), text("You write code.")],
        "messages": [
            *HI,
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, text("Looking."), use]},
            {"role": "user", "content": [result, text("Go on.")]},
            {"role": "system", "content": "Plan mode is off."},
            {"role": "user", "content": "Well?"},
        ],
        "tools": [TOOLS[1], {"type": "web_search_20250305", "name": "web_search"}],
        "metadata": {"user_id": "someone"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    called = {"id": "toolu_1", "type": "function", "function": {"name": "time", "arguments": '{"city": "Oslo"}'}}
    messages = [
        {"role": "system", "content": "You write code."},
        *HI,
        {"role": "assistant", "content": "Looking.", "tool_calls": [called]},
        {"role": "tool", "tool_call_id": "toolu_1", "content": "Error: No clock"},
        {"role": "user", "content": "Go on."},
        *fields["messages"][-2:],
    ]
    function = {"name": "time", "description": TOOLS[1]["description"], "parameters": CITY}
    assert_same_prompt(tiny_server, fields, messages=messages, tools=[{"type": "function", "function": function}])
    beta = claude(tiny_server).beta.messages  # It adds `?beta=true`.
    assert beta.create(**arguments(tiny_server, fields | {"max_tokens": 1})).usage.output_tokens == 1


@both_ways
def test_a_tool_loop_runs_end_to_end(real_server, ask):
    first = ask(
        real_server, messages=ASKING, tools=TOOLS, tool_choice={"type": "any", "disable_parallel_tool_use": True}
    )
    (use,) = first.content
    assert (first.stop_reason, use.type) == ("tool_use", "tool_use")
    assert use.input in ({"city": "Paris"}, {"city": "Oslo"})
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Sunny, 21 C"}
    history = [*ASKING, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask(real_server, messages=history, tools=TOOLS, tool_choice={"type": "none"}, max_tokens=6)
    assert [block.type for block in second.content] == ["text"]


def test_the_tool_that_is_chosen_is_called_though_another_fits(real_server):
    message = create(real_server, messages=ASKING, tools=TOOLS, tool_choice={"type": "tool", "name": "time"})
    assert [block.name for block in message.content] == ["time"]


def test_the_sdk_parses_a_structured_answer(real_server):
    class Place(pydantic.BaseModel):
        city: Literal["Paris", "Oslo"]

    message = claude(real_server).messages.parse(**arguments(real_server, {}), output_format=Place)
    assert isinstance(message.parsed_output, Place)


@both_ways
def test_thinking_text_and_a_call_are_blocks_in_order(scripted_server, ask):
    script = saying("Hmm,", " well.", "</think>", "Forty", "-two", CALL_OPENING, CALL_CLOSING)
    message = ask(scripted_server, thinking=THINKING, tools=[{"name": "add", "input_schema": {}}], **script)
    thought, text, use = message.content
    assert (thought.thinking, text.text, use.name, use.input) == ("Hmm, well.", "Forty-two", "add", {"a": 17})
    assert thought.signature
    assert message.stop_reason == "tool_use"


@both_ways
def test_a_call_that_is_cut_off_is_not_a_reason_to_run_it(scripted_server, ask):
    message = ask(scripted_server, tools=[{"name": "add", "input_schema": {}}], max_tokens=1, **saying(CALL_OPENING))
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})


def test_the_model_thinks_only_when_asked_to(scripted_server):
    for fields, kind in [
        ({}, "text"),
        ({"thinking": {"type": "disabled"}}, "text"),
        ({"thinking": THINKING}, "thinking"),
    ]:
        assert [block.type for block in create(scripted_server, **fields, **saying("Hmm,")).content] == [kind]


@both_ways
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_thought_comes_back_into_the_prompt_whether_or_not_it_was_shown(scripted_server, ask, display):
    first = ask(scripted_server, thinking=THINKING | {"display": display}, **saying("Hmm,", "</think>", "Forty"))
    assert first.content[0].thinking == ("" if display == "omitted" else "Hmm,")
    assert_same_prompt(
        scripted_server,
        {"messages": [*HI, {"role": "assistant", "content": first.content}, *HI]},
        messages=[*HI, {"role": "assistant", "reasoning": "Hmm,", "content": "Forty"}, *HI],
        chat_template_kwargs={"enable_thinking": False},
    )


def test_the_events_come_in_anthropics_order(scripted_server):
    fields = arguments(scripted_server, {"thinking": THINKING, **saying("Hmm,", "</think>", "Forty", "-two")})
    events = claude(scripted_server, KEYS[0]).messages.create(**fields, stream=True)
    assert [event.delta.type if event.type == "content_block_delta" else event.type for event in events] == [
        "message_start",
        *("content_block_start", "thinking_delta", "signature_delta", "content_block_stop"),
        *("content_block_start", "text_delta", "text_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]


def test_half_an_emoji_is_read_as_a_replacement_character(tiny_server):
    def answer(text):
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": 20, **SAMPLED}
        return call(tiny_server, "/v1/messages", body).json["content"]

    assert answer("cut \ud83c here") == answer("cut \ufffd here")


def test_the_sdk_lists_the_model(tiny_server):
    (model,) = claude(tiny_server).models.list()
    assert (model.id, model.max_input_tokens) == ("tiny", 2048)


def test_a_failure_in_mid_stream_is_an_error_event(tiny_server):
    fields = arguments(tiny_server, {"max_tokens": 2000, "ignore_eos": True, "timeout": 0.001})
    with pytest.raises(anthropic.APIStatusError) as caught:
        list(claude(tiny_server).messages.create(**fields, stream=True))
    assert caught.value.body["error"]["type"] == "timeout_error"


def test_a_wrong_key_is_an_authentication_error(scripted_server):
    with pytest.raises(anthropic.AuthenticationError) as caught:
        claude(scripted_server, "sk-wrong").messages.count_tokens(model="", messages=HI)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "authentication_error")


def user(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


BAD = [
    ({"max_tokens": None}, "max_tokens"),
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "tool", "content": "x"}]}, "role"),
    ({"messages": [{"role": "assistant", "content": []}]}, "no content"),
    ({"messages": [{"role": "assistant", "content": [{"type": "tool_use"}]}]}, "tool_use"),
    (user({"type": "image", "source": {"type": "base64", "data": "AA=="}}), "image"),
    (user({"type": "document", "source": {"type": "base64", "data": "AA=="}}), "document"),
    (user({"type": "text"}), "text"),
    (user({"type": "tool_result"}), "tool_use_id"),
    (user({"type": "text", "text": "#" * 3000}), "prompt is too long"),
    ({"tools": [{"name": "add"}]}, "input_schema"),
    ({"tools": TOOLS * 2}, "more than one"),
    ({"tools": TOOLS, "tool_choice": {"type": "tool"}}, "name"),
    ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "add"}}, "add"),
    ({"tool_choice": {"type": "any"}}, "no tools"),
    ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "colour"),
    ({"thinking": {"type": "hard"}}, "thinking"),
    ({"temperature": -1}, "temperature"),
    ({"mcp_servers": [{"type": "url"}]}, "mcp_servers"),
]


def test_bad_input_is_refused_in_anthropics_shape_and_harms_no_one(tiny_server):
    good = {"messages": HI, "max_tokens": 5, "stream": True}
    cases = [("/v1/messages", good | change, 400, "invalid_request_error", word) for change, word in BAD] + [
        ("/v1/messages", b"{", 400, "invalid_request_error", "JSON"),
        ("/v1/messages", good | {"model": "claude"}, 404, "not_found_error", "tiny"),
        ("/v1/messages/batches", good, 404, "not_found_error", "batches"),
        ("/v1/messages/count_tokens", {}, 400, "invalid_request_error", "messages"),
        ("/v1/messages", json.dumps("#" * (16 << 20)).encode(), 413, "request_too_large", "limit"),
    ]
    with bystander(tiny_server):
        for path, body, status, kind, word in cases:
            reply = call(tiny_server, path, body)
            assert (reply.status, reply.json["type"], reply.json["error"]["type"]) == (status, "error", kind), word
            assert word in reply.json["error"]["message"]
