"""`/openapi.json` against the routes that the gateway has, and against what they really take and reply."""

import copy
import re

import pytest
from jsonschema import ValidationError

from greenroom.gateway.actor import HttpFront
from greenroom.messages.cast import Actor
from greenroom.messages.config import Options
from greenroom.messages.control import Setup
from tests.calls import call
from tests.description import bearer, check_reply, check_value, description_of
from tests.gateway.scripted import CALL_CLOSING, CALL_OPENING, KEYS, saying

HI = [{"role": "user", "content": "Hi"}]
ADD = {"name": "add", "parameters": {"type": "object"}}
EVERYTHING = saying("Hmm,", "</think>", "Forty", CALL_OPENING, CALL_CLOSING)
SCORED = {"prompt_logprobs": 1, "return_token_ids": True}
USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
GENERATING = [
    ("/v1/chat/completions", {"messages": HI, "tools": [{"type": "function", "function": ADD}], "logprobs": True}),
    ("/v1/chat/completions", {"messages": HI, "functions": [ADD], "stop": None, **SCORED, **USAGE}),
    ("/v1/completions", {"prompt": [[5, 6], "Hi"], "echo": True, "logprobs": 1, **SCORED, **USAGE}),
    ("/v1/messages", {"messages": HI, "max_tokens": 9, "tools": [{"name": "add", "input_schema": {}}]}),
    ("/v1/messages", {"messages": HI, "max_tokens": 9, "thinking": {"type": "adaptive"}}),
    ("/v1/responses", {"input": "Hi", "tools": [{"type": "function", **ADD}], "top_logprobs": 1}),
    ("/v1/responses", {"input": HI, "tools": [{"type": "custom", "name": "add"}]}),
]


@pytest.fixture
def document(scripted_server):
    return description_of(scripted_server, KEYS[0])


@pytest.fixture
def ask(scripted_server, document):
    """Both the body and the reply must fit the description."""

    def ask(path, body=None, *, method=None, status=200, **names):
        method = method or ("GET" if body is None else "POST")
        if body and status == 200:
            check_value(document, body_schema(document, path), body)
        reply = call(scripted_server, path.format(**names), body, bearer(KEYS[0]), method)
        assert reply.status == status, reply.text
        check_reply(document, method, path, status, reply.headers["Content-Type"], reply.text)
        return reply

    return ask


def body_schema(document, path):
    return document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]


def operations(document):
    return {(method.upper(), path): one for path, item in document["paths"].items() for method, one in item.items()}


def test_it_is_valid_openapi(document):
    import schemathesis  # It is slow to import, and only one worker needs it.

    schemathesis.openapi.from_dict(copy.deepcopy(document)).validate()


async def test_every_route_is_described(document, tmp_path):
    """Give a new route as a `Route`, with the types of its body and its reply."""
    front = HttpFront(Setup(Actor.GATEWAY, "", Options(), "", run_folder=str(tmp_path)), lambda demand: None)
    routes = {(route.method, route.resource.canonical) for route in front._server._app.router.routes()}
    assert {route for route in routes if route[0] != "HEAD"} == operations(document).keys()
    assert all(one["responses"].get("200", {"content": "none"})["content"] for one in operations(document).values())


def test_it_says_which_routes_need_a_key(scripted_server, document):
    for (method, path), operation in operations(document).items():
        reply = call(scripted_server, re.sub(r"\{\w+\}", "x", path), method=method)
        assert (reply.status == 401) == bool(operation.get("security", document["security"])), path
        check_reply(document, method, path, reply.status, reply.headers["Content-Type"], reply.text)


@pytest.mark.parametrize(("path", "body"), GENERATING)
@pytest.mark.parametrize("stream", [False, True])
def test_answers_fit_it(ask, path, body, stream):
    assert "Forty" in ask(path, {**body, **EVERYTHING, "stream": stream}).text


@pytest.mark.parametrize(("path", "body"), dict(GENERATING).items())
def test_errors_fit_it(ask, path, body):
    ask(path, {**body, "temperature": -1}, status=400)
    ask(path, {**body, "model": "other"}, status=404)
    stuck = {"guided_regex": "ab", "bad_words": ["b", "ab"], "chat_template_kwargs": {"enable_thinking": False}}
    assert '"error"' in ask(path, {**body, **stuck, "tools": None, "functions": None, "stream": True}).text


def test_the_other_replies_fit_it(ask, scripted_server):
    for path in ("/health", "/metrics", "/v1/models", "/", "/scene"):
        ask(path)
    ask("/v1/models/{name}", name=scripted_server.model)
    ask("/tokenize", {"messages": HI, "return_token_strs": True})
    ask("/detokenize", {"tokens": ask("/tokenize", {"prompt": "Hi"}).json["tokens"]})
    ask("/v1/messages/count_tokens", {"messages": HI})
    ask("/v1/responses/input_tokens", {"input": HI})
    stored = ask("/v1/responses", {"input": HI, **EVERYTHING}).json["id"]
    ask("/v1/responses/{id}", id=stored)
    ask("/v1/responses/{id}/input_items", id=stored)
    ask("/v1/responses/{id}", method="DELETE", id=stored)


@pytest.mark.parametrize(
    "change", [{"messages": []}, {"n": 129}, {"logit_bias": {"cat": 1}}, {"functions": [{"name": "a\n"}]}]
)
def test_it_has_the_limits_that_the_server_keeps(ask, document, change):
    path, body = "/v1/chat/completions", {"messages": HI, **change}
    ask(path, body, status=400)
    with pytest.raises(ValidationError):
        check_value(document, body_schema(document, path), body)
