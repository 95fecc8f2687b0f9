"""The requests that run while actors are killed. Add to `BODIES` each feature that has state to recover."""

import asyncio
import threading
from collections import Counter
from contextlib import contextmanager

from greenroom.gateway.cli.streams import StreamError, Transcript, open_session, path_for, read_stream
from tests.servers import wait_until

SEATS = 4
FLAGS = ("--max-num-seqs", SEATS, "--max-num-batched-tokens", 48)  # So some requests queue, and prompts are chunked.

_PREAMBLE = "The keeper of the lighthouse wrote down the weather, the ships and the tides every night. " * 4
_LONG = {"max_tokens": 40, "ignore_eos": True}
_COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "green"]}}, "required": ["colour"]}
_TOOL = {"type": "function", "function": {"name": "paint", "parameters": _COLOUR}}


def _chat(text):
    return {"messages": [{"role": "user", "content": text}]}


BODIES = {
    "greedy": {"prompt": "The price is", "temperature": 0, "logprobs": 3, **_LONG},
    "sampled": {"prompt": "Once upon a time", "seed": 1, "top_k": 40, "top_p": 0.9, "logprobs": 1, **_LONG},
    "chat": {**_chat("Name three rivers."), "seed": 2, "logprobs": True, "top_logprobs": 2, **_LONG},
    "shared prefix, first": {"prompt": _PREAMBLE + "On Monday", "seed": 3, "logprobs": 0, **_LONG},
    "shared prefix, second": {"prompt": _PREAMBLE + "One winter", "seed": 4, "logprobs": 0, **_LONG},
    "held-back text": {"prompt": "Call me", "seed": 5, "stop": [*(f"{c}\0" for c in " et"), "q"], **_LONG},
    "split characters": {"prompt": "€ 漢字 🎭 漢字 🎭", "seed": 6, "temperature": 1.3, "logprobs": 0, **_LONG},
    "several choices": {"prompt": [40, 41, 42], "seed": 7, "n": 2, "logprobs": 0, "max_tokens": 20},
    "penalties": {"prompt": "One, two", "seed": 9, "frequency_penalty": 1.5, "repetition_penalty": 1.3, **_LONG},
    "banned words": {"prompt": "It is", "seed": 10, "bad_words": ["the", "a b"], "min_tokens": 20, "max_tokens": 24},
    "prompt logprobs": {"prompt": _PREAMBLE[:150], "seed": 11, "echo": True, "logprobs": 1, "max_tokens": 8},
    "grammar": {"prompt": "Codes:", "seed": 12, "structured_outputs": {"regex": "( [a-f]{2}-[0-9]){5}"}, "logprobs": 1},
    "tool call": {**_chat("Paint it."), "seed": 13, "tools": [_TOOL], "tool_choice": "required", "max_tokens": 70},
    "drafts": {"prompt": [50, 51, 52] * 8, "seed": 15, "allowed_token_ids": [50], "logprobs": 1, **_LONG},
    # A server needs `adapter_flags` for these.
    "adapter": {"model": "red", "prompt": _PREAMBLE + "On Monday", "seed": 3, "logprobs": 0, **_LONG},
    "another adapter": {"model": "green", "prompt": "The price is", "temperature": 0, "logprobs": 1, "max_tokens": 12},
    "one adapter too many": {"model": "blue", **_chat("Hi"), "seed": 14, "logprobs": True, "max_tokens": 12},
    "not streamed": {**_chat("Say hello."), "seed": 8, "logprobs": True, "stream": False, "max_tokens": 20},
}
STREAMED = {name: body for name, body in BODIES.items() if body.get("stream", True)}
# For the openai client: a request that stays open for far longer than a test takes to act on it.
ENDLESS = {"prompt": "Hi", "max_tokens": 1900, "n": 128, "stream": True, "extra_body": {"ignore_eos": True}}


async def ask(http, body, on_text=lambda text: None):
    if body.get("stream", True):
        return await read_stream(http, body, on_text)
    async with http.post(path_for(body), json=body) as reply:
        transcript = Transcript()
        transcript.add(await reply.json())
        return transcript


def answers(server, bodies=BODIES):
    """Asks them all at once. A request that fails has its StreamError for an answer."""

    async def ask_one(http, body):
        try:
            return await ask(http, body)
        except StreamError as error:
            return error

    async def ask_all():
        async with open_session(server.url) as http:
            return await asyncio.gather(*(ask_one(http, body) for body in bodies.values()))

    return dict(zip(bodies, asyncio.run(ask_all()), strict=True))


def calm_answers(server, bodies=BODIES):
    found = answers(server, bodies)
    assert all(isinstance(answer, Transcript) and answer.choices for answer in found.values()), found
    return found


class Load:
    """A client for each body, which asks again as soon as it is answered, so that requests are always open."""

    def __init__(self, url, calm, bodies):
        self.finished = Counter()
        self.events = 0
        self.resumes = 0
        self.stopping = False
        self._url, self._calm, self._bodies = url, calm, bodies
        self._failure = None
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def wait_for_events(self, count=10):
        goal = self.events + count
        wait_until(lambda: self._check() or self.events >= goal, "the streams to go on")

    def wait_for_answers(self):
        """Until every request that is open now has ended."""
        before = self.finished.copy()
        wait_until(lambda: self._check() or all(self.finished[name] > before[name] for name in self._bodies), "answers")

    def finish(self):
        self.stopping = True
        self._thread.join()
        self._check()

    def _check(self):
        if self._failure:
            raise self._failure

    def _run(self):
        try:
            asyncio.run(self._keep_all_asking())
        except Exception as error:
            self._failure = error

    async def _keep_all_asking(self):
        async with open_session(self._url) as http:
            await asyncio.gather(*(self._keep_asking(http, name) for name in self._bodies))

    async def _keep_asking(self, http, name):
        while not self.stopping:
            answer = await ask(http, self._bodies[name], self._count_event)
            assert answer == self._calm[name], f"{name!r} differs from the calm run"
            self.finished[name] += 1
            self.resumes += answer.resumes

    def _count_event(self, text):
        self.events += 1


@contextmanager
def under_load(server, calm, bodies=BODIES, *, may_be_cut=False):
    """Every request that is open during the block must be answered just as in `calm`, on its first connection."""
    load = Load(server.url, calm, bodies)
    try:
        load.wait_for_events()
        yield load
    finally:
        load.stopping = True
    load.finish()
    assert may_be_cut or not load.resumes, "a connection was cut"
    server.wait_until_idle()
