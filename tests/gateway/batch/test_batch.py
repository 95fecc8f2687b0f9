import gzip
import json
import os
import socket
import subprocess
import threading
import tracemalloc
from collections import Counter

import pytest

from greenroom.gateway.batch.source import open_source
from greenroom.gateway.http.bodies import MAX_TEXT_BYTES
from tests.calls import call
from tests.commands import command
from tests.mock_openai import mock_openai
from tests.servers import GREENROOM, PATIENCE_S, greenroom, wait_until


def request(custom_id, url="/v1/completions", **body):
    line = {"custom_id": custom_id, "method": "POST", "url": url, "body": body or {"prompt": custom_id}}
    return json.dumps(line, ensure_ascii=False)


def save(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def echo(handler):
    handler.reply({"id": "cmpl-1", "said": handler.body["prompt"]})


@pytest.fixture
def mock():
    with mock_openai(echo) as server:
        yield server


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def three(tmp_path):
    return save(tmp_path / "in.jsonl", map(request, ["a", "café 日本 🙂", "line\u2028break\x85"]))


def batch(source, out, server, *flags):
    return command("batch", source, "-o", out, "--url", server.url, *flags)


def test_a_server_of_its_own_answers_every_endpoint_as_the_http_server_does(tmp_path, out, tiny_model, tiny_server):
    bodies = {
        "/v1/completions": {"prompt": "Hi", "max_tokens": 8, "logprobs": 1},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8, "logprobs": True},
        "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    }
    lines = [request(url, url, model=str(tiny_model), seed=4, stream=True, **body) for url, body in bodies.items()]
    lines += [request("long", prompt=[5] * 3000), request("other", model="other", prompt="Hi")]
    ended = greenroom("batch", save(tmp_path / "in.jsonl", lines), "-o", out, "--kv-cache-memory-bytes", "64M")

    assert ended.returncode == 0 and "3 answered, 2 with an error" in ended.stderr, ended.stderr
    *good, long, other = rows_of(out)
    for row, (url, body) in zip(good, bodies.items(), strict=True):
        assert (row["custom_id"], row["response"]["status_code"], row["error"]) == (url, 200, None)
        assert row["greenroom"]["version"] == 1
        ours, theirs = row["response"]["body"], call(tiny_server, url, {**body, "seed": 4}).json
        said = [reply.get("choices") or reply["output"][0]["content"] for reply in (ours, theirs)]
        assert said[0] == said[1]
    assert (long["response"]["status_code"], long["error"]["line"]) == (400, 4)
    assert "maximum context length" in long["error"]["message"]
    assert (other["response"]["status_code"], other["error"]["line"]) == (404, 5)


def test_two_jobs_with_the_same_ids_each_get_their_own_answers(tmp_path, tiny_server):
    jobs = []
    for name in ("first", "second"):
        lines = [request(f"id-{i}", model="gpt-4o", prompt=f"{name} {i}", echo=True, max_tokens=4) for i in range(60)]
        arguments = [save(tmp_path / name, lines), "-o", tmp_path / f"{name}.out", "--port", str(tiny_server.port)]
        jobs.append((name, subprocess.Popen([*GREENROOM, "batch", *arguments, "--model", "tiny"])))
    for name, job in jobs:
        assert job.wait(PATIENCE_S) == 0
        texts = [row["response"]["body"]["choices"][0]["text"] for row in rows_of(tmp_path / f"{name}.out")]
        assert [text.startswith(f"{name} {index}") for index, text in enumerate(texts)] == [True] * 60


def test_each_bad_line_gets_a_row_with_its_number(tmp_path, out, mock):
    bad = {
        b"{not json": "not valid JSON",
        b"[1]": "JSON object",
        b'{"custom_id": 7}': "custom_id",
        b'{"custom_id": "m", "method": "GET"}': "POST",
        b'{"custom_id": "u", "url": "/health", "body": {}}': "`url`",
        b'{"custom_id": "v", "url": [], "body": {}}': "`url`",
        b'{"custom_id": "b", "url": "/v1/completions"}': "`body`",
        request("café").encode("cp1252"): "UTF-8",
        b"[" * 100_000: "nested",
        request("x" * (17 << 20)).encode(): "over the limit",
    }
    (source := tmp_path / "in.jsonl").write_bytes(b"\n\n".join([*bad, request("good").encode()]))
    assert batch(source, out, mock).code == 0
    *errors, good = rows_of(out)
    for index, (row, reason) in enumerate(zip(errors, bad.values(), strict=True)):
        assert (row["response"], row["error"]["line"]) == (None, 2 * index + 1)
        assert row["error"]["message"].startswith(f"Line {2 * index + 1}: ") and reason in row["error"]["message"]
    assert (errors[3]["custom_id"], good["response"]["body"]["said"]) == ("m", "good")


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        ("\n".join(map(request, "aba")).encode(), "lines 1 and 3 both have 'a'"),
        (b" \r\n\n", "holds no requests"),
        (gzip.compress(request("a").encode()), "compressed"),
        (request("a").encode("utf-16")[:-1], "cut short"),
        (json.dumps([json.loads(request("a"))]).encode(), "jq -c '.[]'"),
        (json.dumps(json.loads(request("a")), indent=2).encode(), "jq -c '.'"),
    ],
    ids=["duplicates", "blank", "gzip", "cut", "array", "indented"],
)
def test_a_file_that_can_not_be_run_is_refused_before_anything_starts(tmp_path, out, data, reason):
    (source := tmp_path / "in.jsonl").write_bytes(data)
    ended = command("batch", source, "-o", out, "--model", tmp_path / "no model")
    assert (ended.code, reason in ended.stderr, out.exists()) == (1, True, False)


SAVINGS = {
    **{name: lambda text, name=name: text.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be")},
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \t\n\n")).encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "joined": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "notepad": lambda text: ("\r\n" + text.replace("\n", "\r\n")).encode("utf-16"),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_file_as_people_save_it_gives_the_clean_result(tmp_path, three, out, mock, saving):
    (variant := tmp_path / "variant.jsonl").write_bytes(SAVINGS[saving](three.read_text()))
    assert batch(three, out, mock).code == batch(variant, tmp_path / "variant.out", mock).code == 0
    assert (tmp_path / "variant.out").read_bytes() == out.read_bytes()
    assert [row["response"]["body"]["said"] for row in rows_of(out)] == ["a", "café 日本 🙂", "line\u2028break\x85"]


def test_a_reply_may_be_larger_than_any_request(tmp_path, out):
    reply = {"data": ["x" * 1024] * (MAX_TEXT_BYTES // 1024)}
    with mock_openai(lambda handler: handler.reply(reply)) as server:
        batch(save(tmp_path / "in.jsonl", [request("many")]), out, server)
    [row] = rows_of(out)
    assert row["error"] is None and row["response"]["body"] == reply


def test_pipes_work_at_both_ends(three, mock):
    ended = greenroom("batch", "/dev/stdin", "-o", "/dev/stdout", "--url", mock.url, input=three.read_text())
    assert [json.loads(line)["error"] for line in ended.stdout.splitlines()] == [None] * 3


def test_a_run_cut_in_any_part_of_a_row_resumes_with_nothing_lost_or_doubled(three, out, mock):
    batch(three, out, mock)
    whole = out.read_bytes()
    ends = [index for index, byte in enumerate(whole) if byte == ord("\n")]
    for cut in {
        *range(0, len(whole), 29),
        1,
        whole.index("日".encode()) + 1,
        *(e + d for e in ends for d in (-1, 0, 1)),
    }:
        out.write_bytes(whole[:cut])
        mock.bodies.clear()
        assert batch(three, out, mock).code == 0
        assert (out.read_bytes(), len(mock.bodies)) == (whole, sum(end > cut for end in ends))


def test_a_running_job_keeps_its_output_to_itself_and_resumes_once_killed(tmp_path, out):
    release = threading.Event()

    def stall(handler):
        if handler.body["prompt"] == "5":
            release.wait(PATIENCE_S)
        echo(handler)

    source = save(tmp_path / "in.jsonl", [request(str(number)) for number in range(100)])
    with mock_openai(stall) as mock:
        arguments = ["batch", source, "-o", out, "--url", mock.url, "--concurrency", "2"]
        with subprocess.Popen([*GREENROOM, *arguments]) as job:
            try:
                wait_until(lambda: len(mock.bodies) >= 5 + 16 and out.read_bytes().count(b"\n") == 5, "five rows")
                assert "another job is writing" in batch(source, out, mock).stderr
            finally:
                job.kill()
        assert len(mock.bodies) == 5 + 16, "only so many answers may wait in memory"
        release.set()
        assert "already has 5 of 100" in batch(source, out, mock).stderr
    assert [row["response"]["body"]["said"] for row in rows_of(out)] == list(map(str, range(100)))


def test_lines_added_to_the_input_are_the_only_ones_sent(three, out, mock):
    batch(three, out, mock)
    three.write_text(three.read_text() + request("new"))
    assert batch(three, out, mock).code == 0
    assert (len(mock.bodies), rows_of(out)[3]["custom_id"]) == (4, "new")


def test_an_output_that_is_not_this_jobs_is_left_as_it_is(tmp_path, three, out, mock):
    def refused(reason, source=three, target=out, *flags):
        before = target.read_bytes()
        ended = batch(source, target, mock, *flags)
        return (ended.code, reason in ended.stderr, target.read_bytes()) == (1, True, before)

    batch(three, out, mock)
    whole = out.read_bytes()
    out.write_bytes(whole[:-20])
    assert refused("doesn't answer line 1", save(tmp_path / "changed", [request("a", prompt="b"), request("c")]))
    assert refused("which is shorter", save(tmp_path / "shorter", [request("a")]))
    assert refused("begun with no --model", three, out, "--model", "other")
    os.link(three, tmp_path / "link")
    assert refused("is the input file", three, three) and refused("is the input file", three, tmp_path / "link")
    for unrelated in (
        b"My notes",
        b"My notes\n",
        b'{"id":"batch_req_1","custom_id":"a"}',
        b"\xff\x00",
        whole[:20] + b"\n",
    ):
        out.write_bytes(unrelated)
        assert refused("is not a row")
    out.write_bytes(whole.replace(b'"version":1', b'"version":2'))
    assert refused("format version 2")


def test_a_busy_server_and_a_dropped_connection_are_tried_again(three, out):
    tries = Counter()

    def grudge(handler):
        tries[handler.body["prompt"]] += 1
        match tries[handler.body["prompt"]]:
            case 1:
                handler.refuse(429, "Slow down.", Retry_After="0")
            case 2:
                handler.refuse(503, "Busy.", Retry_After="Fri, 25 Dec 2026 08:00:00 GMT")
            case 4:
                echo(handler)

    with mock_openai(grudge) as mock:
        assert batch(three, out, mock).code == 0
    assert [row["response"]["status_code"] for row in rows_of(out)] == [200] * 3


def test_a_fault_that_is_no_lines_own_stops_the_job_and_writes_no_row(three, out, monkeypatch):
    monkeypatch.setattr("greenroom.gateway.batch.job._BUSY_PATIENCE_S", 0.0)
    with mock_openai(lambda handler: handler.refuse(503, "Down."), key="secret") as mock:
        assert "refused the API key" in batch(three, out, mock, "--api-key", "wrong").stderr
        assert "HTTP 503: Down" in batch(three, out, mock, "--api-key", "secret").stderr
        assert "--threads is for a server that" in batch(three, out, mock, "--threads", 1).stderr
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "connection was refused" in command("batch", three, "-o", out, "--port", deaf.getsockname()[1]).stderr
    assert "no line names a model" in command("batch", three, "-o", out).stderr
    assert out.read_bytes() == b""


def test_a_full_disk_is_one_line(three, mock):
    assert "No space left on device" in batch(three, "/dev/full", mock).stderr


def test_reading_a_big_file_keeps_none_of_it(tmp_path):
    source = save(tmp_path / "in.jsonl", (request(f"{number:02000}") for number in range(2000)))
    tracemalloc.start()
    with open_source(source) as opened:
        lines = opened.survey().lines
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert lines == 2000 and peak_bytes < source.stat().st_size / 10
