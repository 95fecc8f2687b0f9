"""LoRA adapters on real servers. tests/test_same_tokens.py and tests/chaos/ run them under load and kills."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from signal import SIGKILL
from uuid import uuid4

import pytest

from greenroom import Engine, InvalidRequestError, SamplingParams
from greenroom.actors.runtime.journal import segments
from tests.calls import Reply, begin, call, complete, metric
from tests.checkpoints import tiny_checkpoint
from tests.commands import command
from tests.loras import write_adapter
from tests.mock_hub import mock_hub
from tests.protocols import bystander, responses, turn
from tests.servers import ONE_THREAD, greenroom, serve, wait_until

PROMPT = list(range(10, 110))
TEXT = "The keeper of the lighthouse wrote down the weather, the ships and the tides every night. " * 2
CHAT = [{"role": "user", "content": TEXT}]
BODIES = {
    "/v1/completions": {"prompt": TEXT, "max_tokens": 8},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 8},
    "/v1/messages": {"messages": CHAT, "max_tokens": 8},
    "/v1/responses": {"input": TEXT, "max_output_tokens": 16},
    "websocket": {"input": TEXT, "max_output_tokens": 16},
}


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(("a", "b")):
        write_adapter(folder / name, tiny_model, seed=seed)
    write_adapter(folder / "misfit", tiny_checkpoint(tmp_path_factory.mktemp("wider"), hidden_size=80))
    return folder


@pytest.fixture(scope="module")
def journal(tmp_path_factory):
    return tmp_path_factory.mktemp("journal")


@pytest.fixture(scope="module")
def _server(tiny_model, folder, journal, tmp_path_factory):
    modules = f"a={folder / 'a'}", json.dumps({"name": "org/b", "path": "someone/b", "base_model_name": "tiny"})
    flags = "--served-model-name", "tiny", "--lora-folder", folder, "--max-loras", 2, "--record", journal
    with (
        mock_hub({"someone/b": folder / "b"}, tmp_path_factory.mktemp("hub")) as hub,
        serve(tiny_model, *ONE_THREAD, "--lora-modules", *modules, *flags, env=hub.environment) as server,
    ):
        yield server
        server.stop(SIGKILL)  # Even so, it must leave nothing behind.


@pytest.fixture
def server(_server):
    yield _server
    _server.wait_until_idle(timeout_s=30)
    for card in call(_server, "/v1/models").json["data"][3:]:
        unload(_server, card["id"])


def load(server, name, path, **fields):
    return call(server, "/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), **fields})


def unload(server, name):
    return call(server, "/v1/unload_lora_adapter", {"lora_name": name})


def cold(server, model, **body):
    return complete(server, model=model, prompt=PROMPT, logprobs=1, cache_salt=uuid4().hex, **body)


def ask(server, endpoint, **fields):
    """The model that answered, its text, and how many tokens came from the cache."""
    body = BODIES[endpoint] | {"temperature": 0, "ignore_eos": True} | fields
    if endpoint == "websocket":
        with responses(server).connect() as connection:
            reply = turn(connection, **body)
    else:
        reply = call(server, endpoint, body).json
    usage = reply["usage"]
    if endpoint == "/v1/messages":
        return reply["model"], reply["content"], usage["cache_read_input_tokens"]
    if "choices" in reply:
        return reply["model"], reply["choices"], usage["prompt_tokens_details"]["cached_tokens"]
    return reply["model"], reply["output"][0]["content"], usage["input_tokens_details"]["cached_tokens"]


def test_the_list_of_models_has_each_adapter_and_its_parent(server):
    cards = server.client().models.list().data
    assert [(card.id, card.parent) for card in cards] == [("tiny", None), ("a", "tiny"), ("org/b", "tiny")]
    assert call(server, "/v1/models/org/b").json["root"] == "someone/b"
    assert call(server, "/v1/models/c").status == call(server, "/tokenize", {"model": "c", "prompt": ""}).status == 404
    assert call(server, "/tokenize", {"model": "a", "prompt": "Hi"}).status == 200


@pytest.mark.parametrize("endpoint", BODIES)
def test_every_endpoint_picks_the_adapter_by_model(server, endpoint):
    names, texts, cached = zip(
        *(ask(server, endpoint, model=name, cache_salt=endpoint) for name in ("tiny", "a", "org/b", "a")), strict=True
    )
    assert names == ("tiny", "a", "org/b", "a")
    assert texts[0] != texts[1] == texts[3] != texts[2] != texts[0]
    assert cached[:3] == (0, 0, 0) and cached[3] > 80


@pytest.mark.parametrize("endpoint", BODIES)
def test_every_endpoint_keeps_salts_apart(server, endpoint):
    text = f"{endpoint} {TEXT}"
    own = {"prompt": text, "input": text, "messages": [{"role": "user", "content": text}]}
    own = {name: value for name, value in own.items() if name in BODIES[endpoint]}
    _, texts, cached = zip(
        *(ask(server, endpoint, cache_salt=salt, **own) for salt in ("a", "b", None, "a")), strict=True
    )
    assert cached[:3] == (0, 0, 0) and cached[3] > 80
    assert all(text == texts[0] for text in texts)


def test_other_weights_under_the_same_name_reuse_no_pages(server):
    def answer(model):
        reply = call(
            server, "/v1/completions", {"model": model, "prompt": PROMPT, "temperature": 0, "logprobs": 1}
        ).json
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        return reply["choices"][0], reply["system_fingerprint"]

    found = [answer("tiny")]
    assert load(server, "x", "a").text == "Success: LoRA adapter 'x' added successfully."
    found.append(answer("x"))
    assert load(server, "x", "b", load_inplace=True).status == 200
    found.append(answer("x"))
    assert [choice for choice, _ in found] == [cold(server, model) for model in ("tiny", "a", "org/b")]
    assert len({fingerprint for _, fingerprint in found}) == 3


def test_a_stream_is_resumed_only_on_the_weights_that_it_began_with(server):
    body = {"model": "x", "prompt": PROMPT, "stream": True}
    load(server, "x", "a")
    first = {"Last-Event-ID": call(server, "/v1/completions", body).text.split("id: ")[1].split()[0]}
    load(server, "x", "b", load_inplace=True)
    refusal = call(server, "/v1/completions", body, first)
    assert (refusal.status, refusal.json["error"]["code"]) == (409, "fingerprint_mismatch")
    load(server, "x", "a", load_inplace=True)
    assert call(server, "/v1/completions", body, first).status == 200


def test_refusals_give_the_reason_and_disturb_no_stream(server, folder, tiny_model, tmp_path):
    (folder / "door").symlink_to(write_adapter(tmp_path, tiny_model))
    with bystander(server):
        for reply, status, reason in (
            (load(server, "x", "misfit"), 400, "has the shape [80, 4]"),
            (load(server, "a", "misfit", load_inplace=True), 400, "has the shape"),
            (load(server, "a", "b"), 400, "has already been loaded"),
            (load(server, "tiny", "b"), 400, "name of the base model"),
            (load(server, "x,y", "b"), 400, "no comma"),
            (load(server, "", "b"), 400, "lora_name"),
            (load(server, "x", "b\0"), 400, "lora_path"),
            (load(server, "x", "b" * 4000), 404, "too long"),
            (load(server, "x", "someone/b"), 404, "can't find adapter_config.json"),
            (load(server, "x", tmp_path), 403, "outside --lora-folder"),
            (load(server, "x", "door"), 403, "outside --lora-folder"),
            (unload(server, "x"), 404, "cannot be found"),
        ):
            assert (reply.status, reason in reply.json["error"]["message"]) == (status, True), reply.text
    assert [card["root"] for card in call(server, "/v1/models").json["data"][1:]] == [str(folder / "a"), "someone/b"]


def test_many_adapters_share_two_slots(server, folder, tiny_model):
    names = [f"many-{seed}" for seed in range(24)]
    with bystander(server), ThreadPoolExecutor(len(names)) as threads:
        for seed, name in enumerate(names):
            assert load(server, name, write_adapter(folder / name, tiny_model, seed=seed, rank=1 + seed)).status == 200
        together = list(threads.map(lambda name: cold(server, name), names))
    assert together == [cold(server, name) for name in names]
    assert len({json.dumps(choice) for choice in together}) == len(names)


def test_the_metrics_name_the_adapters_that_run_and_wait(server, folder, tiny_model):
    load(server, "c", write_adapter(folder / "c", tiny_model, seed=77))
    body = {"prompt": "Hi", "max_tokens": 1900, "n": 30, "ignore_eos": True, "stream": True}
    connections = []
    for model in "a", "org/b", "c":
        connections.append(begin(server, "/v1/completions", body | {"model": model}))
        connections.append(connections[-1].getresponse())
    labels = {"max_lora": "2", "running_lora_adapters": "a,org/b", "waiting_lora_adapters": "c"}
    try:
        wait_until(lambda: metric(server, "vllm:lora_requests_info", **labels), timeout_s=10)
    finally:
        for connection in connections:
            connection.close()


@pytest.mark.thorough
def test_the_engine_and_a_batch_file_give_the_servers_answers(server, tiny_model, folder, tmp_path):
    expected = [cold(server, model, max_tokens=8)["text"] for model in ("a", "tiny")]
    with Engine(tiny_model, lora_modules={"a": folder / "a"}, threads=1, kv_cache_memory_bytes="16M") as engine:
        params = [SamplingParams(model=model, max_tokens=8, temperature=0) for model in ("a", None)]
        assert [result.outputs[0].text for result in engine.generate([PROMPT] * 2, params)] == expected
        with pytest.raises(InvalidRequestError, match="`b` does not exist"):
            engine.generate("Hi", SamplingParams(model="b"))
    bodies = [{"model": model, "prompt": PROMPT, "max_tokens": 8, "temperature": 0} for model in ("a", "overruled")]
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [{"custom_id": body["model"], "url": "/v1/completions", "body": body} for body in bodies]
    source.write_text("\n".join(map(json.dumps, lines)))
    ended = command(
        "batch", source, "-o", out, "--model", tiny_model, "--lora-modules", f"a={folder / 'a'}", *ONE_THREAD
    )
    assert ended.code == 0, ended.stderr
    assert [
        json.loads(row)["response"]["body"]["choices"][0]["text"] for row in out.read_text().splitlines()
    ] == expected


@pytest.mark.thorough(but=["modules1-*", "modules2-*"])
@pytest.mark.parametrize(
    ("modules", "reason"),
    [
        (["x=./misfit"], "can't load the adapter 'x' from ./misfit: model.layers.0."),
        (["x=./a", "x=./b"], "has that name twice"),
        (["x=./absent"], "there is no adapter folder ./absent"),
    ],
)
def test_start_up_refuses_an_adapter_with_the_reason(tiny_model, folder, modules, reason):
    ended = greenroom("serve", tiny_model, "--port", 0, "--lora-modules", *modules, cwd=folder)
    assert ended.returncode == 1 and reason in ended.stderr and "Traceback" not in ended.stderr, ended.stderr


def test_an_adapter_outlives_its_files_and_every_actor(server, folder, tiny_model):
    load(server, "x", write_adapter(folder / "gone", tiny_model, seed=100))
    expected = cold(server, "x")
    shutil.rmtree(folder / "gone")
    for actor in "executor", "scheduler", "gateway":
        server.kill(actor)
    assert cold(server, "x") == expected
    server.swap("gateway")
    assert cold(server, "x") == expected


def test_a_running_request_keeps_its_weights_which_are_freed_once_it_ends(server, folder, tiny_model):
    def stored():
        return {path.name for path in (server.run_folder() / "contents").iterdir()}

    wait_until(lambda: len(stored()) == 2, "the other tests' adapters to be freed")
    before = stored()
    load(server, "x", write_adapter(folder / "brief", tiny_model, seed=101))
    body = {"max_tokens": 40, "ignore_eos": True, "prompt": PROMPT, "temperature": 0, "model": "x"}
    during, expected = stored(), complete(server, **body)
    endless = {"prompt": "Hi", "max_tokens": 1900, "n": 128, "ignore_eos": True, "stream": True}
    with closing(begin(server, "/v1/completions", endless)) as crowd, crowd.getresponse():  # It takes every seat.
        held = begin(server, "/v1/completions", body | {"stream": True})
        stream = held.getresponse()
        load(server, "x", write_adapter(folder / "briefer", tiny_model, seed=102), load_inplace=True)
        assert unload(server, "x").text == "Success: LoRA adapter 'x' removed successfully."
        assert call(server, "/v1/completions", body).status == 404
        wait_until(lambda: stored() == during, "the replacement to be freed")
        server.kill("executor")
    with closing(held):
        events = Reply(stream.status, stream.headers, stream.read().decode()).events
    assert "".join(event["choices"][0]["text"] for event in events) == expected["text"]
    wait_until(lambda: stored() == before, "the first weights to be freed")


def test_a_replay_says_which_adapter_it_lacks(server, journal, folder, tiny_model):
    load(server, "x", write_adapter(folder / "lost", tiny_model, seed=103))
    server.kill("executor")
    cold(server, "x")
    shutil.rmtree(folder / "lost")
    for segment in segments(journal, "executor")[:-1]:
        segment.unlink()
    ended = greenroom("replay", journal, "executor", env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert ended.returncode == 1 and "a journal holds no weights" in ended.stderr and "Traceback" not in ended.stderr
