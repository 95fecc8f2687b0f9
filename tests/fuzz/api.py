"""Schemathesis against a running server. No reply may be a server's error, and each must fit the description.

Few bodies that are drawn from a schema with sixty fields can be run. So a refused one is mended, a field at a time, and
sent again, until what is left of it reaches the model.
"""

import copy
import random
import re
from collections import Counter
from dataclasses import dataclass, field
from unittest.mock import patch

import hypothesis
import requests
import schemathesis
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants
from schemathesis import GenerationMode
from schemathesis.specs.openapi import checks

from tests.description import bearer, description_of
from tests.fuzz.hints import with_hints
from tests.servers import PATIENCE_S

_HI = [{"role": "user", "content": "Hi"}]
_PAIRS = {"text_1": "Hi", "text_2": ["Yes", "No"]}
_RANKED = {"query": "Hi", "documents": ["Yes", "No"]}
# The least that each route takes, by the task that it needs.
PLAIN_BODIES = {
    "generate": {
        "/v1/chat/completions": {"messages": _HI, "max_tokens": 8},
        "/v1/completions": {"prompt": "Hi", "max_tokens": 8},
        "/v1/messages": {"messages": _HI, "max_tokens": 8},
        "/v1/messages/count_tokens": {"messages": _HI},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 8},
        "/v1/responses/input_tokens": {"input": "Hi"},
        "/tokenize": {"messages": _HI},
        "/detokenize": {"tokens": [5]},
    },
    "embed": {"/v1/embeddings": {"input": "Hi"}, "/score": _PAIRS, "/rerank": _RANKED, "/tokenize": {"prompt": "Hi"}},
    "classify": {"/classify": {"input": "Hi"}, "/score": _PAIRS, "/rerank": _RANKED},
}
_LENGTHS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_CHECKS = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_headers_conformance,
    checks.response_schema_conformance,
]
_FAILURE_IN_A_STREAM = re.compile(rb'"type":"(server_error|api_error|service_unavailable_error|overloaded_error)"')


def speech_bodies(file):
    return {f"/v1/audio/{name}": {"file": file} for name in ("transcriptions", "translations")}


@dataclass
class Tally:
    cases: int = 0
    statuses: Counter = field(default_factory=Counter)
    kept: Counter = field(default_factory=Counter)  # The drawn fields of the requests that were answered.

    answered: list = field(default_factory=list)

    def __str__(self):
        sent, answered = self.statuses.total(), self.statuses[200]
        each = self.kept.total() / max(1, answered)
        return f"{self.cases} cases, {sent} requests, {answered} answered with {each:.1f} drawn fields each"


class Fuzzer:
    def __init__(self, server, key=None):
        document = description_of(server, key)
        self._server = server
        self._published = schemathesis.openapi.from_dict(copy.deepcopy(document))
        self._hinted = schemathesis.openapi.from_dict(with_hints(document))
        self._headers = bearer(key)

    def run(self, path, plain, cases, seed=0):
        """Half of the cases have hints, a quarter only fit the schema, and a quarter break it.

        As many again are crosses of those that were answered, since drawing a case costs more than running it.
        """
        tally = Tally()
        ways = [
            (self._hinted, GenerationMode.POSITIVE, cases // 2),
            (self._published, GenerationMode.POSITIVE, cases // 4),
            (self._published, GenerationMode.NEGATIVE, cases // 4),
        ]
        with requests.Session() as session:
            session.trust_env = False
            for schema, mode, count in ways:
                strategy = schema[path]["POST"].as_strategy(generation_mode=mode)
                _for_each(strategy, count, seed, lambda case: self._try(session, case, plain, tally))
            chance, parents = random.Random(seed), list(tally.answered)
            for _ in range(cases):
                self._try(session, _crossed(chance, parents), plain, tally)
        return tally

    def _try(self, session, case, plain, tally):
        tally.cases += 1
        if isinstance(case.body, dict):
            case.body = _brief(plain | case.body, plain)
        while (reply := self._send(session, case, tally)).status_code != 200:
            if not isinstance(case.body, dict):
                return
            if case.headers and "Last-Event-ID" in case.headers:
                del case.headers["Last-Event-ID"]
            else:
                case.body = _mended(case.body, plain, reply.text)
        tally.kept.update(_drawn(case.body, plain))
        tally.answered.append(case)

    def _send(self, session, case, tally):
        reply = case.call(self._server.url, session, self._headers, timeout=PATIENCE_S)
        tally.statuses[reply.status_code] += 1
        asked_for_it = reply.status_code == 504 and case.body.get("timeout")
        failed = reply.status_code >= 500 or _FAILURE_IN_A_STREAM.search(reply.content)
        assert asked_for_it or not failed, f"{case.path} {case.body!r} got {reply.status_code} {reply.text[-500:]}"
        self._published[case.path]["POST"].Case().validate_response(reply, _CHECKS)
        return reply


def _for_each(strategy, count, seed, attempt):
    """Nothing is shrunk, which would take thousands of requests."""
    options = {"phases": [hypothesis.Phase.generate], "suppress_health_check": list(hypothesis.HealthCheck)}

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=count, deadline=None, database=None, **options)
    @hypothesis.given(strategy)
    def each(case):
        attempt(case)

    # Hypothesis would draw on the constants of whichever modules are imported, so that no seed could be repeated.
    with patch.object(providers, "_get_local_constants", Constants):
        each()


def _crossed(chance, parents):
    cases = chance.choices(parents, k=4)
    body = {name: value for case in cases for name, value in case.body.items() if chance.random() < 0.7}
    return cases[0].operation.Case(body=body, media_type=cases[0].media_type)


def _drawn(body, plain):
    return [name for name, value in body.items() if value is not None and value != plain.get(name)]


def _brief(body, plain):
    """A long answer shows no more than a short one."""
    for name in _LENGTHS:
        if name in plain and body[name] is None:
            body[name] = plain[name]
        elif type(body.get(name)) is int and 0 < body[name] < 10_000:
            body[name] = body[name] % 32 + 1
    return body


def _mended(body, plain, refusal):
    """Without the field that the refusal names, or else the likeliest cause. A list loses an item first."""
    drawn = [name for name, value in body.items() if name not in plain or value != plain[name]]
    assert drawn, f"the plain body got {refusal}"
    named = [name for name in drawn if re.search(rf"[`.\"]{re.escape(name)}\b", refusal)]
    constraints = [name for name in drawn if name.startswith("guided_") and body[name] is not None]
    nested = [name for name in drawn if re.search(r"\[\{|: \{", repr({name: body[name]}))]
    name = (named or constraints or nested or drawn)[-1]
    if isinstance(body[name], list) and len(body[name]) > 1:
        return body | {name: body[name][1:]}
    return plain | {other: value for other, value in body.items() if other != name}
