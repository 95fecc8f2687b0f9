"""Choosing several models, on the command line or in a file."""

import pytest

from greenroom.gateway.cli import serve
from greenroom.messages.config import DEFAULT_MODEL, Options
from tests.commands import command
from tests.manual.pages import blocks

ONE = '[[models]]\nmodel = "a"\n'


@pytest.fixture
def chosen(monkeypatch, tmp_path):
    """The options that the command would serve, or its error."""

    def chosen(*words, config=None):
        served = []
        monkeypatch.setattr(serve, "supervise", lambda models, terminal: served.extend(models))
        if config is not None:
            (tmp_path / "models.toml").write_text(config)
            words += "--config", tmp_path / "models.toml"
        ended = command("serve", *words)
        return ended.stderr if ended.code else served

    return chosen


def test_flags_apply_to_every_model(chosen):
    assert chosen() == [Options(DEFAULT_MODEL)]
    assert chosen("a", "--lazy-load", "b", "--memory-budget-bytes", "2G") == [
        Options(name, lazy_load=True, memory_budget_bytes=2 << 30) for name in "ab"
    ]


@pytest.mark.parametrize(
    "flag",
    [
        "--served-model-name=x",
        "--revision=x",
        "--chat-template=x",
        "--lora-modules=x=y",
        '--speculative-config={"method": "draft_model", "model": "x"}',
    ],
)
def test_a_flag_that_can_only_mean_one_model_is_refused_by_name(chosen, flag):
    assert f"{flag.partition('=')[0]} can only mean one model" in chosen("a", "b", flag)
    assert len(chosen("a", flag)) == 1


@pytest.mark.parametrize("words", ["a --api-key k secret", "--api-key k secret a", "a --api-key=k secret --lazy-load"])
def test_a_second_value_of_a_flag_is_not_taken_for_a_model(chosen, words):
    assert (
        chosen(*words.split()) == "error: --api-key takes one value: repeat it for each, and put the models before it"
    )
    assert [options.api_key for options in chosen("--api-key", "k", "a")] == [("k",)]
    assert [options.api_key for options in chosen("a", "b", "--api-key", "k", "--api-key", "l")] == [("k", "l")] * 2


def test_a_models_table_overrides_the_defaults_and_a_flag_overrides_all(chosen):
    config = """
        version = 1
        server = { port = 9000, api_key = ["k"] }
        defaults = { threads = 1, max_num_seqs = 2, kv_cache_memory_bytes = "1M" }
        models = [
            { model = "a", max_num_seqs = 3, speculative_config = { method = "none" } },
            { model = "a", served_model_name = "b", threads = 4, idle_timeout = 60 },
        ]
    """
    a, b = chosen(config=config)
    assert (a.port, a.api_key, a.threads, a.max_num_seqs, a.speculative_config.method) == (9000, ("k",), 1, 3, "none")
    assert (b.port, b.name, b.threads, b.max_num_seqs, b.kv_cache_memory_bytes) == (9000, "b", 4, 2, 1 << 20)
    assert {(one.port, one.threads) for one in chosen("--port", 8000, "--threads", 2, config=config)} == {(8000, 2)}


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ("[[models]", "is not valid TOML"),
        (ONE, "it has no version"),
        ("version = 2\n" + ONE, "its version is 2"),
        ("version = 1", "it lists no model"),
        ("version = 1\n[models]\nmodel = 'a'", "it lists no model"),
        ("version = 1\nport = 1\n" + ONE, "`port` must be under [server]"),
        ("version = 1\n[default]\n" + ONE, "unknown key `default`: did you mean `defaults`?"),
        ("version = 1\nserver = 3\n" + ONE, "[server] must be a table"),
        ("version = 1\n[server]\nthreads = 1\n" + ONE, "[server]: `threads` is a model's"),
        ("version = 1\n[defaults]\nrevision = 'x'\n" + ONE, "`revision` can only mean one model"),
        ("version = 1\n" + ONE + "port = 1", "[[models]] number 1: `port` is the whole server's"),
        ("version = 1\n" + ONE + "max-num-seqs = 1", "unknown key `max-num-seqs`: did you mean `max_num_seqs`?"),
        ("version = 1\n" + ONE + "threads = '1'", "number 1: `threads`: Expected int | null, got str"),
        ("version = 1\n" + ONE + "threads = 0", "`threads`: Expected int >= 1"),
        ("version = 1\n" + ONE + "kv_disk_bytes = 'big'", "`kv_disk_bytes`: 'big' is not a size"),
        ("version = 1\n" + ONE + "speculative_config = { method = 'x' }", "`speculative_config`: "),
        ("version = 1\n" + ONE + "[[models]]\nthreads = 1", "[[models]] number 2: `model` is missing"),
        ("version = 1\n" + ONE + ONE, "2 models are named a"),
    ],
)
def test_a_fault_in_the_file_is_one_line_that_says_where(chosen, config, reason):
    error = chosen(config=config)
    assert reason in error
    assert "\n" not in error


def test_other_faults_are_one_line(chosen, tmp_path):
    assert "2 models are named a" in chosen("a", "b", "a")
    assert "give MODEL or --config, not both" in chosen("a", config="")
    assert "can't read --config" in chosen("--config", tmp_path / "nothing.toml")
    assert chosen("--threads", 0, config="version = 1\n" + ONE).startswith("error: --threads: ")


def test_each_model_has_its_own_replicas_and_then_stays_loaded(chosen):
    config = f'version = 1\n{ONE}data_parallel_size = 3\nrouting_policy = "round_robin"\n[[models]]\nmodel = "b"'
    assert chosen(config=config) == [Options("a", data_parallel_size=3, routing_policy="round_robin"), Options("b")]
    assert "--data-parallel-size stays loaded" in chosen("--lazy-load", config=config)


def test_the_documented_file_is_read(chosen):
    config = blocks("docs/configuration.md", "toml")[0]
    assert [options.name for options in chosen(config=config)] == ["chat", "embed", "rerank"]
