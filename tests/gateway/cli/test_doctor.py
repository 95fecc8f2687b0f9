"""`greenroom doctor`. Most cases examine in the test's own process, which has torch already."""

import os
import re
import tomllib

import pytest

from greenroom.actors.executor import examiner, loader
from greenroom.gateway.cli import checkup, doctor
from tests.checkpoints import tiny_checkpoint
from tests.commands import command
from tests.mock_hub import mock_hub
from tests.servers import ROOT, greenroom

CPU = ("--device", "cpu")


@pytest.fixture(autouse=True)
def _in_this_process(monkeypatch):
    monkeypatch.setattr(doctor, "_in_a_process", examiner.examine)


def report(ended):
    lines = {}
    for line in ended.stdout.splitlines():
        lines.setdefault(line[:12].strip(), []).append(line[13:])
    return {topic: " | ".join(texts) for topic, texts in lines.items()}


def test_with_no_model_it_describes_the_machine(monkeypatch):
    monkeypatch.setenv("GREENROOM_KERNEL_PATH", "portable")
    monkeypatch.setattr(checkup, "most_descriptors", lambda: 1024)
    ended = command("doctor", *CPU, "--threads", 1024)
    said = report(ended)
    assert (ended.code, said["device"], said["threads"]) == (0, "cpu, as --device says", "1024, as --threads says")
    assert said["kernel path"].startswith("portable, as GREENROOM_KERNEL_PATH says")
    assert all(advice in said["warning"] for advice in ("portable kernels are slow", "take turns", "ulimit -Hn"))
    assert "tracing" in said["extras"].partition("Not installed")[0] and "model" not in said


def test_it_says_why_there_are_so_few_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(6)))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    for cores, why in ((6, "6 of 8, by the affinity mask"), (3, "3 of 8, by the cgroup's CPU quota")):
        monkeypatch.setattr(checkup, "usable_cores", lambda cores=cores: cores)
        assert report(command("doctor", *CPU))["cores"] == why


def test_its_sizes_are_those_that_the_server_starts_with(tiny_model, tiny_server):
    ended = command("doctor", tiny_model, "--threads", 1, "--kv-cache-memory-bytes", "512M")
    said = report(ended)
    assert (ended.code, said["fits"][:3]) == (0, "yes")
    assert f"KV cache: {said['KV cache']}\n" in tiny_server.log
    assert f"Weights: {said['weights'].partition(',')[0]};" in tiny_server.log


def test_a_hub_model_is_sized_without_its_weights(tmp_path):
    folder = tiny_checkpoint(tmp_path / "sharded", shards=2, dtype="float16")
    flags = *CPU, "--kv-cache-memory-bytes", "8M"
    with mock_hub({"some/model": folder}, tmp_path / "cache") as hub:
        ended = greenroom("doctor", "some/model", *flags, env=os.environ | hub.environment)
    assert (ended.returncode, [name for name in hub.downloads if name.endswith(".safetensors")]) == (0, [])
    said, local = report(ended), report(command("doctor", folder, *flags))
    assert (said["weights"], said["KV cache"]) == (local["weights"], local["KV cache"])
    on_disk_kib = sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1024
    assert float(said["download"].split()[0]) == pytest.approx(on_disk_kib, rel=0.01)


def test_the_remedy_for_a_model_that_does_not_fit_works(tmp_path, monkeypatch):
    model = tiny_checkpoint(tmp_path, max_position_embeddings=1 << 22)
    monkeypatch.setattr(loader, "available_bytes", lambda: 400 << 20)
    ended = command("doctor", model, *CPU)
    most = int(re.search(r"not enough memory.*lower --max-model-len to at most (\d+)", report(ended)["error"])[1])
    codes = [command("doctor", model, *CPU, "--max-model-len", tokens).code for tokens in (most, most + 16)]
    assert (ended.code, codes) == (1, [0, 1])


def test_replicas_and_models_share_one_budget_unless_they_take_turns(tiny_model, tmp_path):
    other, flags = tiny_checkpoint(tmp_path), (*CPU, "--memory-budget-bytes", "1G")
    assert (
        "its other replicas have" in report(command("doctor", tiny_model, *flags, "--data-parallel-size", 2))["error"]
    )
    assert "--lazy-load" in report(command("doctor", tiny_model, other, *flags))["error"]
    in_turns = command("doctor", tiny_model, other, *flags, "--lazy-load")
    assert (in_turns.code, report(in_turns)["fits"].count("yes")) == (0, 2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tensor-parallel-size", 5], "tensor-parallel-size"),
        (["--max-model-len", 4096], "past the model's context of 2048"),
        (["--dtype", "float16"], "doesn't run on"),
        (["--kv-offloading-size", 1 << 20], "--kv-offloading-size takes"),
        (["--speculative-config", '{"method": "draft_model", "model": "./no"}'], "there is no folder ./no"),
        (["--otlp-traces-endpoint", "nowhere"], "must be like"),
        (["--api-key", ""], "--api-key is empty"),
        (["--api-key-file", "./no"], "can't read --api-key-file"),
        (["--ssl-certfile", "./no"], "can't load --ssl-certfile"),
        (["--lora-folder", "./no"], "is not a folder"),
        (["--lora-modules", "nameless"], "--lora-modules"),
        (["--chat-template", "no.jinja"], "no.jinja"),
        (["--tool-call-parser", "no"], "--tool-call-parser 'no' is unknown"),
        (["--reasoning-parser", "no"], "--reasoning-parser 'no' is unknown"),
    ],
)
def test_what_would_stop_the_server_is_an_error_below_the_machines_report(tiny_model, flags, cause):
    ended = command("doctor", tiny_model, *CPU, *flags)
    assert (ended.code, "kernel path" in report(ended)) == (1, True)
    assert cause in report(ended)["error"]


def test_a_variable_that_opentelemetry_refuses_is_an_error(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "0")
    ended = command("doctor", *CPU, "--otlp-traces-endpoint", "127.0.0.1:1")
    assert ended.code == 1 and "OTEL_ variables: max_queue_size" in report(ended)["error"]


def test_it_knows_every_extra_that_users_have():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    packages = {name: tuple(re.match(r"[\w-]+", one)[0] for one in listed) for name, listed in extras.items()}
    assert {name: packages[name] for name in packages.keys() - {"test", "fuzz"}} == checkup.EXTRAS
