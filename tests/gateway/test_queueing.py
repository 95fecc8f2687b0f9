"""A server with one seat, kept busy."""

import asyncio
from contextlib import closing, contextmanager

import pytest

from tests.calls import CAT, P, begin, call, complete, end, force, metric
from tests.costs import cheaply
from tests.crowds import OVERLOAD, Crowd, Habit
from tests.servers import serve, wait_until

PATH = "/v1/completions"
ENDLESS = {"prompt": P, "max_tokens": 8000, "logit_bias": force(CAT), "stream": True}


@pytest.fixture(scope="module")
def _server(real_model):
    with serve(real_model, "--max-num-seqs", 1, "--max-num-queued-reqs", 11) as server:
        yield server


@pytest.fixture
def server(_server):
    yield _server
    _server.wait_until_idle(timeout_s=30)


@contextmanager
def busy(server):
    with closing(begin(server, PATH, ENDLESS)) as connection, connection.getresponse() as response:
        response.readline()
        yield


def enqueue(server, body):
    waiting = metric(server, "vllm:num_requests_waiting")
    connection = begin(server, PATH, body)
    wait_until(lambda: metric(server, "vllm:num_requests_waiting") > waiting, "the request to be queued")
    return connection


def test_a_full_queue_answers_503_and_those_that_hang_up_never_run(server):
    with busy(server):
        answered = metric(server, "greenroom_prompt_tokens_total")
        queued = [enqueue(server, {"prompt": [9] * 2000, "stream": bool(number % 2)}) for number in range(10)]
        refused = call(server, PATH, {"prompt": P})
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        assert server.probes() == (200, 200)
        for connection in queued:
            connection.close()
        wait_until(lambda: metric(server, "vllm:num_requests_waiting") == 0, "the queue to empty")
    assert complete(server, max_tokens=1)["text"]
    assert metric(server, "greenroom_prompt_tokens_total") == answered + len(P)


def test_under_ten_times_the_load_those_let_in_finish_and_the_rest_get_503(server):
    """`scripts/overload` does this with 2,000 streams."""
    body = {"prompt": P, "max_tokens": 3, "seed": 1, "logprobs": 20}
    habits = [Habit("quick", body), Habit("slow", body, pause_s=0.02), Habit("stalled", body, stall_s=0.2)]
    crowd = Crowd(server.port, habits)
    with cheaply(server):
        asyncio.run(crowd.press(11 * OVERLOAD, lambda: crowd.outcomes.total() < 200))
    assert crowd.outcomes.keys() == {"quick", "slow", "stalled", "refused"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_hang_up_in_the_middle_of_a_prompt_stops_its_work(server, stream):
    before = metric(server, "greenroom_computed_tokens_total")
    with closing(begin(server, PATH, {"prompt": [10 + stream] * 8000, "stream": stream})):
        wait_until(lambda: metric(server, "greenroom_computed_tokens_total") > before, "the prompt to be begun")
    server.wait_until_idle()
    assert metric(server, "greenroom_computed_tokens_total") < before + 4000


def test_a_lower_priority_number_goes_first(server):
    with busy(server):
        usual = enqueue(server, ENDLESS)
        urgent = enqueue(server, {"prompt": P, "max_tokens": 1, "priority": -1})
    with closing(usual):
        assert end(urgent).status == 200
        assert wait_until(lambda: metric(server, "vllm:num_requests_running")) == 1


def test_a_request_that_outlasts_its_timeout_ends_with_an_error(server):
    with busy(server):
        queued = call(server, PATH, {"prompt": P, "timeout": 0.2})
    assert (queued.status, queued.json["error"]["type"]) == (504, "timeout_error")
    assert "timed out after 2 s" in call(server, PATH, {**ENDLESS, "timeout": 2}).events[-1]["error"]["message"]


@pytest.mark.thorough
def test_the_operators_timeout_caps_a_clients(tiny_model):
    with serve(tiny_model, "--request-timeout", 0.001) as server:
        assert call(server, PATH, {"prompt": "Hi", "max_tokens": 2000, "ignore_eos": True, "timeout": 99}).status == 504


def test_a_limit_on_tokens_counts_those_that_were_computed(tiny_model):
    with serve(tiny_model, "--rate-limit-tokens", 2000) as server:
        prompts = [[9] * 1500] * 4 + [[10] * 2000, [11] * 2000, [12] * 2000]
        statuses = [call(server, PATH, {"prompt": prompt, "max_tokens": 1}).status for prompt in prompts]
        assert statuses[:5] == [200] * 5
        assert statuses[-1] == 429
