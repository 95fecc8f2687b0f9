"""Plain HTTP, for what an SDK won't send or doesn't show."""

import http.client
import json
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

P = [504, 4319, 314]  # "The price is", to SmolLM2.
CAT, NEWLINE, SPACE, EOS = 2644, 198, 216, 2


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        """The data of each server-sent event."""
        data = [line.removeprefix("data: ") for line in self.text.split("\n") if line.startswith("data: ")]
        return [json.loads(one) for one in data if one != "[DONE]"]


def begin(server, path, body=None, headers=None, method=None):
    """Sends a request, and returns its connection with nothing read. Bytes go as they are."""
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    data = body if body is None or isinstance(body, bytes) else json.dumps(body)
    connection.request(method or ("GET" if body is None else "POST"), path, data, headers or {})
    return connection


def end(connection):
    try:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())
    finally:
        connection.close()


def call(server, path, body=None, headers=None, method=None):
    return end(begin(server, path, body, headers, method))


def complete(server, **body):
    """The first choice of a greedy completion."""
    reply = call(server, "/v1/completions", {"prompt": P, "temperature": 0, **body})
    assert reply.status == 200, reply.text
    return reply.json["choices"][0]


def force(*tokens):
    return {str(token): 100 for token in tokens}


def metric(server, name, headers=None, **labels):
    families = text_string_to_metric_families(call(server, "/metrics", headers=headers).text)
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items()) if samples else None
