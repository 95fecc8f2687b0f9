"""A server's OpenAPI description, made strict, and real replies held to it."""

import json
from functools import cache

from jsonschema import Draft202012Validator

from tests.calls import call


@cache
def description_of(server, key=None):
    """A published object may gain fields. Here it may not, so that a field left undescribed is noticed."""
    reply = call(server, "/openapi.json", headers=bearer(key))
    assert reply.status == 200, reply.text
    document = reply.json
    for schema in document["components"]["schemas"].values():
        schema["additionalProperties"] = False
    return document


def bearer(key):
    return {"Authorization": f"Bearer {key}"} if key else {}


def check_reply(document, method, path, status, media_type, text):
    """`path` is as the description spells it."""
    content = document["paths"][path][method.lower()]["responses"][str(status)]["content"]
    schema = content[media_type := media_type.partition(";")[0]].get("schema")
    if media_type == "application/json":
        check_value(document, schema, json.loads(text))
    elif media_type == "text/event-stream":
        payloads = schema["properties"]["data"]["anyOf"][-1]["contentSchema"]
        events = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
        assert events
        for data in events[: -1 if events[-1] == "[DONE]" else None]:
            check_value(document, payloads, json.loads(data))


def check_post(server, path, body, headers=None):
    reply = call(server, path, body, headers)
    assert reply.status == 200, reply.text
    check_reply(description_of(server), "POST", path, 200, reply.headers["Content-Type"], reply.text)


def check_value(document, schema, value):
    Draft202012Validator({**schema, "components": document["components"]}).validate(value)
