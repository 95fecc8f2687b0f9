"""One server of several models: each gives the tokens of a lone server, whatever happens to the others."""

import json
import re
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from signal import SIGKILL

import psutil
import pytest

from greenroom.gateway.cli.streams import StreamError
from tests.calls import call, metric
from tests.chaos.faulty import Faults, segfault
from tests.chaos.workload import BODIES, ENDLESS, STREAMED, answers, calm_answers, under_load
from tests.checkpoints import tiny_checkpoint
from tests.commands import command
from tests.loras import write_adapter
from tests.pooling import tiny_pooler
from tests.protocols import receive_until, responses, text_of, turn
from tests.servers import FIVE, serve, wait_until

# A tiny model takes about 650 MiB, nearly all for its processes. So one more fits beside the two that stay.
CONFIG = """
version = 1
server = {{ memory_budget_bytes = "2200M", load_timeout = 3000, record = "{folder}/journal" }}
models = [
    {{ model = "{tiny}", served_model_name = "first", lora_modules = {modules}, threads = 2 }},
    {{ model = "{folder}/other", served_model_name = "other", lora_folder = "{folder}" }},
    {{ model = "{folder}/embedder", served_model_name = "embedder", lazy_load = true }},
    {{ model = "{tiny}", served_model_name = "lazy", lazy_load = true }},
    {{ model = "{tiny}", served_model_name = "huge", lazy_load = true, kv_cache_memory_bytes = "1G" }},
    {{ model = "{folder}/broken", served_model_name = "broken", idle_timeout = 1000 }},
]

[defaults]
threads = 1
max_num_seqs = 4
kv_cache_memory_bytes = "32M"
kv_disk_folder = "{folder}/kv"
"""
FEW = ("greedy", "chat", "shared prefix, first")


def for_model(model):
    return {f"{name} of {model}": BODIES[name] | {"model": model} for name in FEW}


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    write_adapter(folder / "adapter", tiny_checkpoint(folder / "other", seed=1))
    tiny_pooler(folder / "embedder", "BertModel")
    (shutil.copytree(tiny_model, folder / "broken") / "tokenizer.json").write_text("{")
    (folder / "faults").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(tiny_model, tiny_adapters, folder):
    modules = json.dumps([word for word in map(str, tiny_adapters) if "=" in word])
    (folder / "models.toml").write_text(CONFIG.format(folder=folder, tiny=tiny_model, modules=modules))
    with serve(None, "--config", folder / "models.toml", env={"FAULTS": str(folder / "faults")}) as server:
        yield server


@pytest.fixture(scope="module")
def expected(server, calm):
    """`calm` is from a server of its own, of the checkpoint that `first` and `lazy` have."""
    lazy = {f"{name} of lazy": calm[name] for name in FEW}
    return calm | lazy | calm_answers(server, for_model("other"))


@pytest.fixture
def busy(server, expected):
    """Requests that name no model go to the first."""
    bodies = {name: STREAMED[name] for name in (*FEW, "adapter", "grammar")} | for_model("other")
    return lambda **options: under_load(server.of("first"), expected, bodies, **options)


def statuses(server):
    return {card["id"]: card["status"] for card in call(server, "/v1/models").json["data"] if not card["parent"]}


def refusal(server, path, **body):
    reply = call(server, path, body)
    return reply.status, reply.json["error"]["message"]


def memfds(pid, kind):
    names = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):
            names.append(link.readlink().name)
    return sum(f"greenroom-{kind}" in name for name in names)


def arenas(server):
    """How many models' weights the supervisor holds."""
    return memfds(server.pid, "weights")


def test_it_starts_with_those_that_are_not_lazy_and_goes_on_without_one_that_fails(server):
    assert re.search(r"could not load .*model=broken .*tokenizer", server.log)
    assert re.findall(r'^curl .*"model": "(\w+)"', server.log, re.MULTILINE) == ["first", "other"]
    found = statuses(server)
    assert list(found) == ["first", "other", "embedder", "lazy", "huge", "broken"]
    assert list(found.values())[:5] == ["loaded"] * 2 + ["unloaded"] * 3
    assert (server.health(), arenas(server)) == (200, 2)


def test_each_model_has_its_own_tokens_and_adapters(server, expected, folder):
    bodies = BODIES | for_model("other")
    assert answers(server, bodies) == {name: expected[name] for name in bodies}
    assert expected["greedy of other"] != expected["greedy"]
    for name in "red", "first":
        assert (
            "belongs to the model first"
            in refusal(server, "/v1/load_lora_adapter", lora_name=name, lora_path="adapter")[1]
        )
    assert refusal(server, "/v1/load_lora_adapter", lora_name="pink", lora_path="adapter", model="first")[0] == 400
    assert call(server, "/v1/load_lora_adapter", {"lora_name": "pink", "lora_path": "adapter"}).status == 200
    assert [call(server, f"/v1/models/{name}").json["parent"] for name in ("red", "pink")] == ["first", "other"]
    assert calm_answers(server, for_model("pink"))["greedy of pink"] != expected["greedy of other"]
    assert call(server, "/v1/unload_lora_adapter", {"lora_name": "pink"}).status == 200


def test_only_listed_models_are_loaded(server, folder):
    status, reason = refusal(server, "/v1/completions", model=str(folder / "other"), prompt="Hi")
    assert (status, "This server has `first`, `other`" in reason) == (404, True)


def test_one_conversation_may_go_from_model_to_model_over_http_and_a_socket(server):
    sampled = {"temperature": 0, "max_output_tokens": 8}
    opening = responses(server).create(model="first", input="One", **sampled)
    following = {"input": "Two", "previous_response_id": opening.id, **sampled}
    over_http = [responses(server).create(model=model, **following).output_text for model in ("first", "other")]
    with responses(server).connect() as connection:
        assert [text_of(turn(connection, model=model, **following)) for model in ("first", "other")] == over_http
    assert over_http[0] != over_http[1]


def test_metrics_and_the_debug_commands_tell_the_models_apart(server, expected, folder):
    def counts():
        return [metric(server, "vllm:generation_tokens_total", model_name=name) for name in ("first", "other", "lazy")]

    first, other, lazy = counts()
    call(server, "/v1/completions", {"model": "other", "prompt": "Hi", "max_tokens": 3, "ignore_eos": True})
    assert counts() == [first, other + 3, lazy]
    assert [metric(server, "greenroom_model_loaded", model_name=name) for name in ("other", "huge")] == [1, 0]
    rows = json.loads(command("ps", "--json", "--port", server.port).stdout)
    assert [row["model"] for row in rows[:11]] == [None, *["first"] * 5, *["other"] * 5]
    for words, reason in (
        (["inspect", "scheduler"], "several models: give --model with one of first, other"),
        (["swap", "scheduler", "--model", "huge"], "isn't loaded"),
        (["swap", "gateway", "--model", "first"], "one gateway for all"),
        (["tap", "--model", "nobody"], "has no model nobody"),
        (["chaos"], "give --model"),
    ):
        assert reason in command(*words, "--port", server.port).stderr
    assert json.loads(command("inspect", "gateway", "--model", "other", "--port", server.port).stdout)["epoch"] == 1
    assert "several models: give --model" in command("trace", folder / "journal").stderr
    way = ("trace", folder / "journal", "--request", expected["greedy of other"].id, "--model")
    assert [command(*way, model).code for model in ("first", "other")] == [1, 0]
    assert "all match" in command("replay", folder / "journal", "gateway", "--model", "other").stdout


def test_killing_each_actor_of_one_cast_changes_nothing_in_either(server, busy):
    pids = server.of("first").pids()
    with busy() as load:
        for actor in FIVE:
            server.of("other").kill(actor)
            load.wait_for_events()
        load.wait_for_answers()
    assert server.of("first").pids() == pids
    assert server.of("other").restarts() == {"gateway": 0, **dict.fromkeys(FIVE, 1)}


def test_a_supervisor_that_is_out_of_descriptors_replaces_an_actor_once_it_has_some(server, busy):
    scheduler = psutil.Process(server.of("other").pids()["scheduler"])
    limits = resource.prlimit(server.pid, resource.RLIMIT_NOFILE)
    with busy() as load:
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            scheduler.kill()
            wait_until(lambda: "Too many open files" in server.log)
        finally:
            resource.prlimit(server.pid, resource.RLIMIT_NOFILE, limits)
        load.wait_for_answers()


def test_the_streams_of_every_model_resume_when_the_gateway_is_killed(server, busy):
    with busy(may_be_cut=True) as load:
        server.kill("gateway")
        load.wait_for_answers()
    assert load.resumes


@pytest.mark.thorough
def test_a_crash_loop_in_one_cast_leaves_the_others_serving(server, expected, folder):
    faults = Faults(folder / "faults")
    server.of("other").swap("scheduler", "tests.chaos.faulty:scheduler")
    faults.set("scheduler", "always", segfault)
    failures = answers(server, for_model("other")).values()
    assert all(isinstance(one, StreamError) and "keeps crashing" in str(one) for one in failures)
    wait_until(lambda: metric(server, "greenroom_model_healthy", model_name="other") == 0)
    assert server.request("/health") == (200, '{"status":"degraded"}')
    assert answers(server, {"chat": BODIES["chat"]}) == {"chat": expected["chat"]}
    faults.clear()
    wait_until(lambda: metric(server, "greenroom_model_healthy", model_name="other") == 1)


@pytest.mark.thorough
def test_a_model_that_can_never_fit_says_so(server):
    status, reason = refusal(server, "/v1/completions", model="huge", prompt="Hi")
    assert (status, "not enough memory" in reason, "models that stay loaded" in reason) == (503, True, True)
    assert server.of("huge").rows().keys() == server.rows().keys()


@pytest.mark.thorough
def test_requests_wait_for_a_load_through_a_swap_of_the_gateway(server, expected):
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(answers, server, for_model("lazy"))
        wait_until(lambda: statuses(server)["lazy"] != "unloaded")
        server.swap("gateway")
        assert waiting.result() == {name: expected[name] for name in for_model("lazy")}


def test_a_model_waits_for_a_busy_one_to_make_room_and_that_one_leaves_nothing_behind(server, busy):
    with ThreadPoolExecutor() as threads:
        with server.client().completions.create(model="lazy", **ENDLESS) as stream:
            next(stream)
            pids = [row.pid for row in server.of("lazy").rows().values() if row.model]
            boards = memfds(gateway := server.rows()["gateway"].pid, "board")
            embedding = threads.submit(call, server, "/v1/embeddings", {"input": "Hi"})
            wait_until(lambda: "waiting for memory" in server.log)
            assert (statuses(server)["lazy"], embedding.done()) == ("loaded", False)
            with responses(server).connect() as connection:  # One that waits can be cancelled, and then be followed.
                connection.send({"type": "response.create", "model": "embedder", "input": "Hi"})
                connection.send({"type": "response.cancel"})
                cancelled = receive_until(connection)[-1]["response"]
                assert (cancelled["status"], embedding.done()) == ("cancelled", False)
                assert text_of(turn(connection, input="Hi", previous_response_id=cancelled["id"], max_output_tokens=4))
        with busy():
            assert embedding.result().json["model"] == "embedder"
    assert (statuses(server)["lazy"], arenas(server)) == ("unloaded", 3)
    assert not any(map(psutil.pid_exists, pids))
    assert (len(list(server.run_folder().glob(f"{gateway}-*"))), memfds(gateway, "board")) == (3, boards)


def test_a_route_that_a_model_cannot_serve_says_what_it_does(server):
    status, reason = refusal(server, "/v1/completions", model="embedder", prompt="Hi")
    assert (status, "makes embeddings" in reason, "ask for `first`" in reason) == (400, True, True)
    assert "generates text" in refusal(server, "/v1/embeddings", model="lazy", input="Hi")[1]
    assert "one of first, other, lazy," in command("chaos", "--model", "embedder", "--port", server.port).stderr
    tokens = call(server, "/tokenize", {"model": "embedder", "prompt": "river stone"}).json["tokens"]
    assert "river stone" in call(server, "/detokenize", {"model": "embedder", "tokens": tokens}).json["prompt"]


def test_nothing_outlives_the_supervisor(server):
    folder = server.run_folder()
    server.stop(SIGKILL)
    wait_until(lambda: not (server.processes() or folder.exists()), lambda: f"the end of {server.processes()}")
