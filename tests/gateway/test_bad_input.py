"""The bystander: while each bad request is refused, a stream goes on as it would alone, and no actor restarts.

Each refusal is also cheap, in CPU time and in memory.
"""

import gzip
import resource
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from threading import Event

import psutil
import pytest

from greenroom.actors.tokenizer.vetting import MAX_COMPILE_S
from tests.calls import begin, call, complete
from tests.costs import MOST_REFUSAL_S, cheaply
from tests.servers import wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HI = {"messages": [{"role": "user", "content": "Hi"}]}
TOOL = {"type": "function", "function": {"name": "add"}}
BYSTANDER = {"prompt": "Once", "max_tokens": 200, "ignore_eos": True, "temperature": 1, "seed": 1, "logprobs": 1}


def schema(spec):
    return {
        **HI,
        "stream": True,
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": spec}},
    }


def tool_with(parameters):
    function = {"name": "add", "parameters": parameters}
    return {**HI, "tools": [{"type": "function", "function": function}], "tool_choice": "required"}


# The route, the body, and a word that the error must hold.
BAD = [
    (COMPLETIONS, b"", "JSON"),
    (COMPLETIONS, b'{"prompt": "Hi"', "JSON"),
    (COMPLETIONS, b'{"prompt": "\xff"}', "JSON"),
    (COMPLETIONS, b'{"prompt": "Hi", "temperature": NaN}', "JSON"),
    (COMPLETIONS, b"[]", "object"),
    (COMPLETIONS, b'{"a":' * 5000 + b"1" + b"}" * 5000, "nested"),
    (COMPLETIONS, {}, "prompt"),
    *[(COMPLETIONS, {"prompt": empty, "stream": True}, "empty") for empty in ("", [], [[]], ["Hi", ""])],
    *[(COMPLETIONS, {"prompt": ids}, "vocabulary") for ids in ([504, 49152], [-1], [1 << 40])],
    (COMPLETIONS, {"prompt": [1 << 70]}, "64 bits"),
    (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
    (COMPLETIONS, {"prompt": [5] * 2048}, "maximum context length"),
    (COMPLETIONS, {"prompt": "word " * 1_000_000}, "too long"),
    (COMPLETIONS, {"prompt": "Hi", "unknown": [[]] * 500_000}, "brackets"),
    (COMPLETIONS, {"prompt": "word " * 100_000, "n": 128}, "copies"),
    (COMPLETIONS, {"prompt": ["Hi"] * 128, "bad_words": ["x" * 256] * 1024}, "copies"),
    (COMPLETIONS, {"prompt": [5] * 2000, "n": 24, "prompt_logprobs": 20, "stream": True}, "logprobs of its prompts"),
    (CHAT, {"messages": HI["messages"] * 20_001, "truncate_prompt_tokens": 9}, "20001 messages"),
    ("/tokenize", {"prompt": "🙂" * 500_001}, "2000004 bytes"),
    ("/detokenize", {"tokens": [5] * 2_000_001}, "2000001 tokens"),
    ("/detokenize", {"tokens": [0] * 200_000}, "2600000 bytes"),
    (COMPLETIONS, {"prompt": ["Hi"] * 65, "n": 2}, "128 choices"),
    *[
        (COMPLETIONS, {"prompt": "Hi", name: value}, word or name)
        for name, value, word in [
            ("max_tokens", 0, None),
            ("max_tokens", 2048, "maximum context length"),
            ("min_tokens", 17, None),
            ("n", 0, "$.n"),
            ("n", 1 << 40, "128"),
            ("temperature", -1, None),
            ("temperature", "hot", None),
            ("top_p", 0, None),
            ("top_k", -2, None),
            ("min_p", 2, None),
            ("seed", 1 << 63, None),
            ("logprobs", 21, None),
            ("prompt_logprobs", -1, None),
            ("repetition_penalty", 0, None),
            ("frequency_penalty", 3, None),
            ("logit_bias", {"cat": 1}, None),
            ("logit_bias", {"509": 1}, "vocabulary"),
            ("allowed_token_ids", [], None),
            ("allowed_token_ids", [-1], "vocabulary"),
            ("stop_token_ids", [509], "vocabulary"),
            ("bad_words", [" "], None),
            ("bad_words", ["x"] * 1025, None),
            ("bad_words", ["x" * 257], None),
            ("stop", ["x"] * 65, None),
            ("stop", "x" * 1025, None),
            ("stop_token_ids", [5] * 1025, None),
            ("logit_bias", dict.fromkeys(range(262_145), 1), "262144"),
            ("allowed_token_ids", [5] * 262_145, "262144"),
            ("truncate_prompt_tokens", 0, None),
            ("timeout", 0, None),
            ("use_beam_search", True, None),
            ("suffix", "end", None),
            ("structured_outputs", {}, "exactly one"),
            ("structured_outputs", {"regex": "a", "choice": ["a"]}, "exactly one"),
            ("structured_outputs", {"regex": "a", "whitespace_pattern": " "}, "whitespace_pattern"),
            ("structured_outputs", {"structural_tag": "{"}, "tag"),
            ("guided_regex", "(ab", "regex"),
            ("guided_regex", "a" * 10_001, "10000"),
            ("guided_grammar", "a" * 100_001, "100000"),
            ("guided_json", {"const": "a" * 1_000_000}, "1000000"),
            ("guided_json", {"properties": {str(number): {} for number in range(5001)}}, "5000"),
            ("guided_choice", [], "choice"),
            ("guided_grammar", "start: gone", "gone"),
            ("guided_json", "{", "JSON"),
        ]
    ],
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "wizard", "content": "Hi"}]}, "wizard"),
    (CHAT, {"messages": [{"role": "user"}]}, "content"),
    (
        CHAT,
        {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]},
        "no image input",
    ),
    (CHAT, {**HI, "top_logprobs": 2}, "logprobs"),
    (CHAT, {**HI, "add_generation_prompt": True, "continue_final_message": True}, "both"),
    (CHAT, {**HI, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
    (CHAT, {**HI, "tool_choice": "required"}, "no tools"),
    (CHAT, {**HI, "tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "gone"}}}, "gone"),
    (CHAT, {**HI, "tools": [TOOL, TOOL]}, "more than one"),
    (CHAT, {**HI, "tools": [TOOL] * 1025}, "1024"),
    (CHAT, {**HI, "tools": [{"type": "function", "function": {"name": 'a"\nb'}}]}, "name"),
    (CHAT, {**HI, "response_format": {"type": "json_schema"}}, "schema"),
    (CHAT, {**schema({}), "guided_regex": "a"}, "only one"),
    (CHAT, schema({"type": "colour"}), "colour"),
    (CHAT, schema({"$ref": "#/$defs/gone"}), "gone"),
    (CHAT, schema({"type": "string", "pattern": "(ab"}), "(ab"),
    (CHAT, tool_with({"type": "object", "properties": {"a": {"type": "colour"}}}), "colour"),
    ("/tokenize", {}, "prompt"),
    ("/detokenize", {"tokens": [509]}, "vocabulary"),
]


@pytest.fixture
def bystander(tiny_server):
    alone, done = complete(tiny_server, **BYSTANDER), Event()

    def stand_by():
        while not done.is_set():
            assert complete(tiny_server, **BYSTANDER) == alone

    with ThreadPoolExecutor() as threads:
        standing = threads.submit(stand_by)
        yield tiny_server
        done.set()
        standing.result()


def test_bad_input_gets_a_400_that_names_the_cause(bystander, subtests):
    for number, (path, body, word) in enumerate(BAD):
        with subtests.test(case=number, word=word), cheaply(bystander):
            reply = call(bystander, path, body)
            assert reply.status == 400, reply.text
            assert reply.json["error"].keys() == {"message", "type", "param", "code"}
            assert word.lower() in reply.json["error"]["message"].lower()


def test_a_constraint_that_is_slow_to_compile_is_refused_within_the_limit_on_that(bystander):
    with cheaply(bystander, MAX_COMPILE_S + 2 * MOST_REFUSAL_S):
        reply = call(bystander, COMPLETIONS, {"prompt": "Hi", "guided_regex": ".?" * 5000})
    assert reply.status == 400 and "constraint" in reply.json["error"]["message"].lower()


def test_other_refusals_have_their_own_status(bystander):
    with cheaply(bystander):
        replies = [
            call(bystander, CHAT, {**HI, "model": "other"}),
            call(bystander, "/v1/nothing", {}),
            call(bystander, CHAT),
            call(bystander, CHAT, b" " * (17 << 20)),
            call(bystander, CHAT, b"", {"Content-Length": str(1 << 40)}),
            call(bystander, CHAT, gzip.compress(bytes(1 << 20)) * 100, {"Content-Encoding": "gzip"}),
        ]
    assert [reply.status for reply in replies] == [404, 404, 405, 413, 413, 413]
    assert all(reply.json["error"]["message"] for reply in replies)


def test_a_short_prompt_does_not_wait_for_a_long_one_to_be_tokenized(tiny_server):
    long = {"prompt": "word " * 399_000, "truncate_prompt_tokens": 9, "max_tokens": 1, "n": 2}
    with closing(begin(tiny_server, COMPLETIONS, long)), closing(begin(tiny_server, COMPLETIONS, long | {"stop": "x"})):
        wait_until(lambda: tiny_server.rows()["tokenizer"].queue_depth > 2, "both to be with the tokenizer")
        assert complete(tiny_server, prompt="Hi", max_tokens=1)["finish_reason"]
        assert tiny_server.rows()["tokenizer"].queue_depth


def test_unknown_fields_and_nulls_are_ignored(tiny_server):
    nulls = dict.fromkeys(("stop", "n", "logit_bias", "response_format", "stream_options", "suffix"))
    assert complete(tiny_server, prompt="Hi", colour="blue", **nulls) == complete(tiny_server, prompt="Hi")


def test_connections_are_refused_before_descriptors_run_out(tiny_server):
    gateway = tiny_server.pids()["gateway"]
    limits = resource.prlimit(gateway, resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.prlimit, gateway, resource.RLIMIT_NOFILE, limits)
        resource.prlimit(gateway, resource.RLIMIT_NOFILE, (400, limits[1]))
        replies = [stack.enter_context(closing(begin(tiny_server, "/v1/models"))).getresponse() for _ in range(450)]
        assert (replies[0].status, replies[-1].status) == (200, 503)
        assert b"too many open connections" in replies[-1].read()
        assert tiny_server.health() == 200
        silent = [stack.enter_context(socket.create_connection(("127.0.0.1", tiny_server.port))) for _ in range(300)]
        assert silent[-1].recv(1) == b""
        assert psutil.Process(gateway).num_fds() < 380
