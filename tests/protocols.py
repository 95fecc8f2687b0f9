"""The Responses and Anthropic SDKs, made to check every reply against their own types."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event

import anthropic
from openai.types.responses import ResponsesServerEvent
from pydantic import TypeAdapter

from tests.calls import complete
from tests.servers import PATIENCE_S

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "error")

_SOCKET_EVENT = TypeAdapter(ResponsesServerEvent)


def responses(server, **options):
    return server.client(_strict_response_validation=True, **options).responses


def claude(server, api_key="unused"):
    return anthropic.Anthropic(
        base_url=server.url, api_key=api_key, max_retries=0, timeout=PATIENCE_S, _strict_response_validation=True
    )


def receive(connection):
    """A WebSocket's next event. Those that aren't our own must fit the SDK's types."""
    event = json.loads(connection.recv_bytes())
    if not event["type"].startswith("response.input."):
        _SOCKET_EVENT.validate_python(event, strict=True)
    return event


def receive_until(connection, *types):
    events = [receive(connection)]
    while events[-1]["type"] not in (types or LAST_EVENTS):
        assert events[-1]["type"] not in LAST_EVENTS, events[-1]
        events.append(receive(connection))
    return events


def turn(connection, **fields):
    """The response, or the error."""
    connection.send({"type": "response.create", **fields})
    last = receive_until(connection)[-1]
    return last.get("response", last)


def text_of(response):
    return "".join(part["text"] for item in response["output"] if item["type"] == "message" for part in item["content"])


@contextmanager
def bystander(server):
    """Seeded requests run all through the block, and each must come out as it does alone."""
    body = {"prompt": "Once", "max_tokens": 100, "ignore_eos": True, "temperature": 1, "seed": 1, "logprobs": 1}
    alone, done = complete(server, **body), Event()

    def keep_asking():
        while True:
            assert complete(server, **body) == alone
            if done.is_set():
                return

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            yield
        finally:
            done.set()
        asking.result()
