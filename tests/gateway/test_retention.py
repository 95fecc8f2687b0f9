"""Asking to keep a prefix, through the real SDKs."""

import anthropic
import openai
import pytest

from tests.protocols import CITY, claude
from tests.servers import ONE_THREAD, serve

FIVE_MINUTES, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
LONG = "one two three four " * 10
TOOL = {"name": "time", "description": LONG, "input_schema": CITY}
USE = {"type": "tool_use", "id": "toolu_1", "name": "time", "input": {"city": LONG}}
RESULT = {"type": "tool_result", "tool_use_id": "toolu_1"}
SAMPLED = {"temperature": 1, "seed": 3, "ignore_eos": True}


def text(words, mark=None):
    return {"type": "text", "text": words} | ({"cache_control": mark} if mark else {})


def user(*content):
    return {"role": "user", "content": list(content)}


def create(server, salt, messages, key="one", **fields):
    extra = SAMPLED | {"cache_salt": salt}
    return claude(server, key).messages.create(
        model=server.model, max_tokens=4, messages=messages, extra_body=extra, **fields
    )


# Each takes a mark, and what follows the marked block.
PLACES = {
    "system": lambda mark, rest: {"system": [text(LONG, mark), text(rest)], "messages": [user(text("Hi"))]},
    "system, and so the tools": lambda mark, rest: {
        "system": [text("Be brief.", mark)],
        "tools": [TOOL],
        "messages": [user(text(rest))],
    },
    "tool": lambda mark, rest: {"tools": [TOOL | {"cache_control": mark}], "messages": [user(text(rest))]},
    "message": lambda mark, rest: {"messages": [user(text("Hi"), text(f"é€ {LONG}", mark), text(rest))]},
    "call": lambda mark, rest: {
        "messages": [
            user(text("Hi")),
            {"role": "assistant", "content": [USE | {"cache_control": mark}]},
            user(RESULT | {"content": rest}),
        ]
    },
    "within a result": lambda mark, rest: {
        "messages": [
            user(text("Hi")),
            {"role": "assistant", "content": [USE]},
            user(RESULT | {"content": [text(LONG, mark)]}, text(rest)),
        ]
    },
}


@pytest.mark.parametrize("place", PLACES)
def test_a_mark_covers_what_another_ending_can_read_and_changes_no_answer(tiny_server, place):
    marked = create(tiny_server, place, **PLACES[place](FIVE_MINUTES, "a" + LONG))
    other = create(tiny_server, place, **PLACES[place](FIVE_MINUTES, "b" + LONG)).usage
    plain = create(tiny_server, f"plain {place}", **PLACES[place](None, "a" + LONG))
    written = marked.usage.cache_creation_input_tokens
    assert written > 32 and other.cache_read_input_tokens in (written, written + 16)
    assert (other.cache_creation_input_tokens, plain.usage.cache_creation_input_tokens) == (0, 0)
    assert (marked.content, marked.usage.input_tokens + written) == (plain.content, plain.usage.input_tokens)


def test_usage_tells_the_lifetimes_apart_and_a_top_level_mark_covers_the_prompt(tiny_server):
    fields = {"system": [text(LONG, HOUR)], "messages": [user(text(LONG))]}
    hour = create(tiny_server, "hour", **fields).usage.cache_creation
    both = create(tiny_server, "both", cache_control=FIVE_MINUTES, **fields).usage
    assert (hour.ephemeral_5m_input_tokens, both.cache_read_input_tokens) == (0, 0)
    assert both.cache_creation.ephemeral_1h_input_tokens == hour.ephemeral_1h_input_tokens > 0
    assert sum(both.cache_creation.model_dump().values()) == both.cache_creation_input_tokens
    assert 0 < both.input_tokens <= 16


def chat(client, model, content, salt="", **fields):
    messages, extra = [{"role": "user", "content": content}], {"cache_salt": salt}
    reply = client.chat.completions.create(model=model, messages=messages, max_tokens=1, extra_body=extra, **fields)
    return reply.usage.prompt_tokens, reply.usage.prompt_tokens_details


def respond(client, model, content, salt="", **fields):
    items, extra = [{"role": "user", "content": content}], {"cache_salt": salt}
    reply = client.responses.create(model=model, input=items, max_output_tokens=1, extra_body=extra, **fields)
    assert reply.prompt_cache_retention == fields.get("prompt_cache_retention")
    return reply.usage.input_tokens, reply.usage.input_tokens_details


@pytest.mark.parametrize("ask", [chat, respond])
def test_openai_fields_mark_the_prompt_or_a_part_of_it(tiny_server, ask):
    client = tiny_server.client()

    def written(content=LONG, **fields):
        tokens, details = ask(client, "tiny", content, f"{ask.__name__} {fields}", **fields)
        return details.cache_write_tokens / ((tokens - 1) // 16 * 16)

    assert written() == 0
    assert written(prompt_cache_retention="24h") == written(prompt_cache_retention="in_memory") == 1
    assert written(prompt_cache_options={"ttl": "30m"}) == 1
    part = {"type": "text" if ask is chat else "input_text", "text": LONG}
    parts = [part | {"prompt_cache_breakpoint": {"mode": "explicit"}}, part]
    assert 0.3 < written(parts, prompt_cache_options={"mode": "explicit", "ttl": "30m"}) < 0.7
    for name, value in (("prompt_cache_retention", "7d"), ("prompt_cache_options", {"ttl": 60})):
        with pytest.raises(openai.BadRequestError, match=name):
            written(**{name: value})


@pytest.mark.parametrize("mark", [{"type": "forever"}, {"ttl": "1h"}, FIVE_MINUTES | {"ttl": "2h"}, "ephemeral"])
def test_a_bad_mark_is_refused_wherever_it_is(tiny_server, mark):
    top_level = {"messages": [user(text("Hi"))], "cache_control": mark}
    for fields in (top_level, *(place(mark, "Hi") for place in PLACES.values())):
        with pytest.raises(anthropic.BadRequestError, match="cache_control"):
            create(tiny_server, "", **fields)


def test_marked_prompts_outlast_a_flood_that_evicts_the_rest(tiny_model):
    sizes = (
        "--max-model-len",
        "256",
        "--kv-cache-memory-bytes",
        "300K",
        "--max-num-seqs",
        "2",
        "--cache-eviction-policy",
        "lfu",
    )
    with serve(tiny_model, *ONE_THREAD, *sizes, "--api-key", "one", "--api-key", "two") as server:
        client, messages = server.client(api_key="two"), [user(text(LONG))]

        def cached():
            return [
                create(server, "marked", messages, cache_control=HOUR).usage.cache_read_input_tokens,
                chat(client, server.model, LONG, "marked chat", prompt_cache_retention="24h")[1].cached_tokens,
                respond(client, server.model, LONG, "marked response", prompt_cache_retention="24h")[1].cached_tokens,
                chat(client, server.model, LONG, "plain")[1].cached_tokens,
            ]

        assert cached() == [0] * 4
        client.completions.create(model=server.model, prompt=[[n] * 250 for n in range(5, 15)], max_tokens=1)
        whole = (chat(client, server.model, LONG)[0] - 1) // 16 * 16
        assert cached() == [whole, whole, whole, 0]
