import itertools
import json
import sys
import threading

import pytest

from greenroom.gateway.bench.client import Timing
from greenroom.gateway.bench.report import summarize
from tests.commands import command
from tests.mock_openai import mock_openai
from tests.servers import PATIENCE_S


def answer(handler, tokens=None):
    """As plainly as a server may: no usage and no [DONE]."""
    handler.begin_stream()
    for _ in range(tokens or handler.body["max_tokens"]):
        handler.event(**{"delta": {"content": "x"}} if "messages" in handler.body else {"text": "x"})
    handler.event("length")


def bench(server, tmp_path, *flags):
    ended = command("bench", "--url", f"{server.url}/v1/", "--json", tmp_path / "report.json", *flags)
    return ended, json.loads((tmp_path / "report.json").read_text())


def test_every_workload_runs_on_a_real_server(tiny_server, tmp_path):
    ended, report = bench(tiny_server, tmp_path, "--scale", 0.1, "--plot", tmp_path / "plot.png")
    results = report["results"]
    assert (ended.code, report["version"], report["model"], report["prompts"]) == (0, 1, "tiny", "text")
    assert [result["workload"] for result in results] == [
        "single",
        "batch",
        "prefill",
        "agents",
        *["poisson"] * 5,
        "chat",
    ]
    assert [result["output_tokens"] for result in results[:4]] == [2 * 13, 3 * 13, 2, 3 * 6]
    for result in results:
        assert (result["failed"], result["short"]) == (0, 0)
        assert 0 < result["first_token_ms"]["p50"] <= result["first_token_ms"]["p99"] < result["seconds"] * 1000
        assert f"{result['tokens_per_s']:.1f}" in ended.stdout
    assert results[2]["tokens_per_s"] == results[2]["prompt_tokens"] / results[2]["seconds"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_workloads_have_their_published_sizes(tmp_path):
    with mock_openai(answer, key="secret") as mock:
        _, report = bench(mock, tmp_path, "--only", "single,batch,prefill,agents", "--api-key", "secret")
    sent = mock.bodies[5:]  # After one to try the fields, and four to warm up.
    sizes = [(32, 128)] * 2 + [(128, 128)] * 32 + [(2048, 1)] * 2 + [(1056, 64)] * 32
    assert [(len(body["prompt"]), body["max_tokens"]) for body in sent] == sizes
    assert len({tuple(body["prompt"][:1024]) for body in sent[-32:]}) == 1
    assert len({tuple(body["prompt"]) for body in sent}) == len(sent)
    assert [round(r["tokens_per_s"] * r["seconds"]) for r in report["results"]] == [256, 4096, 4096, 2048]


def test_each_turn_of_a_chat_holds_the_earlier_answers(tmp_path):
    with mock_openai(answer) as mock:
        bench(mock, tmp_path, "--only", "chat", "--scale", 0.05)
    assert sorted(len(body["messages"]) for body in mock.bodies[1:]) == [2, 2, 4, 4, 6, 6, 8, 8]
    assert mock.bodies[-1]["messages"][2] == {"role": "assistant", "content": "xxx"}


def test_poisson_arrivals_do_not_wait_for_answers(tmp_path):
    all_there, numbers = threading.Barrier(8), itertools.count()

    def hold(handler):
        if next(numbers) >= 3:
            all_there.wait(PATIENCE_S)
        answer(handler)

    with mock_openai(hold) as mock:
        _, report = bench(mock, tmp_path, "--only", "poisson", "--scale", 0.02, "--rates", 40)
    assert [(r["offered_per_s"], r["requests"], r["failed"]) for r in report["results"]] == [(40, 8, 0)]


def test_a_server_that_takes_only_openais_fields_is_measured_and_its_short_answers_shown(tmp_path):
    def strict(handler):
        plain = isinstance(handler.body["prompt"], str) and "ignore_eos" not in handler.body
        return answer(handler, 3) if plain else handler.refuse(400, "Unknown field.")

    with mock_openai(strict) as mock:
        ended, report = bench(mock, tmp_path, "--only", "single")
    assert (report["prompts"], report["ignore_eos"]) == ("text", False)
    assert (report["results"][0]["short"], report["results"][0]["output_tokens"]) == (2, 6)
    assert "2 ended with fewer tokens" in ended.stdout


def test_every_kind_of_failure_is_counted_and_shown(tmp_path):
    numbers = itertools.count(-3)

    def flaky(handler):
        match next(numbers):
            case 0:
                handler.refuse(503, "Busy \x1b[2J")
            case 1:
                handler.begin_stream()
                handler.event(text="cut")
            case 2:
                handler.begin_stream()
                handler.wfile.write(b'data: {"error": {"message": "Out of memory."}}\n\n')
            case 3:
                handler.begin_stream()
                handler.wfile.write(b'data: {"choices": [7]}\n\n')
            case 4:
                pass
            case _:
                answer(handler)

    with mock_openai(flaky) as mock:
        ended, report = bench(mock, tmp_path, "--only", "batch", "--scale", 0.25, "--plot", tmp_path / "plot.svg")
    (result,) = report["results"]
    assert (ended.code, ended.stderr) == (1, "error: 5 of 8 requests failed")
    assert (result["failed"], len(result["errors"]), result["output_tokens"]) == (5, 5, 3 * 32)
    assert "1 failed: HTTP 503: Busy \\x1b[2J" in ended.stdout and "1 failed: Out of memory." in ended.stdout
    assert "5 of 8 failed" in (tmp_path / "plot.svg").read_text()


def test_the_figures_follow_from_the_arrival_times():
    timings = [Timing(10.0, [10 + n / 1000, 10.5 + n / 1000], output_tokens=2) for n in range(101)]
    result = summarize("batch", [*timings, Timing(0.0, [99.0], output_tokens=50, error="cut")], 4.0, None, None)
    assert (result.tokens_per_s, result.requests_per_s, result.errors) == (50.5, 25.25, {"cut": 1})
    first = result.first_token_ms
    assert (first.mean, first.p50, first.p90, first.p99, first.max) == (50, 50, 90, 99, 100)
    assert result.inter_token_ms.p50 == result.inter_token_ms.max == 500


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--plot", "plot.png"], "pip install '.[bench]'"),
        (["--plot", "plot.doc"], ".png"),
        (["--json", "gone/report.json"], "can't write"),
        (["--only", "singel"], "single, batch"),
        (["--rates", "1,0"], "above zero"),
        (["--rates", "fast"], "above zero"),
    ],
)
def test_what_would_spoil_a_run_is_refused_before_it(tmp_path, monkeypatch, flags, reason):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with mock_openai(answer) as mock:
        ended = command("bench", "--url", mock.url, *flags)
    assert (ended.code, reason in ended.stderr, mock.bodies) == (1, True, [])
