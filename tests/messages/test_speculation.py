"""`--speculative-config`, from the flag and the Python option to the plan."""

from pathlib import Path

import pytest

from greenroom import EngineError
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.planning import Hardware, make_plan
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.flags import flags, to_options
from greenroom.gateway.engine.options import private_options
from greenroom.messages.speculation import Speculation
from tests.toys import toy_plan


def options(config):
    return to_options({flag.field: flag.default for flag in flags()} | {"speculative_config": config})


def plan(config, kinds="full"):
    return make_plan(options(config), Path(), toy_plan(kinds=kinds).model, "", Hardware(2, 1 << 32))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ('{"method": "none"}', Speculation("none")),
        ("{}", Speculation("ngram")),
        ('{"model": "[ngram]", "num_speculative_tokens": 4}', Speculation("ngram", 4)),
        ('{"method": "ngram_gpu", "prompt_lookup_max": 4, "revision": null}', Speculation(prompt_lookup_max=4)),
        ('{"model": "a/small", "draft_tensor_parallel_size": 1}', Speculation("draft_model", model="a/small")),
        ('{"model": "a/EAGLE3-8B"}', Speculation("eagle3", model="a/EAGLE3-8B")),
        ('{"method": "deepseek_mtp", "num_speculative_tokens": 1}', Speculation("mtp", 1)),
    ],
)
def test_it_reads_as_in_vllm(config, expected):
    assert options(config).speculative_config == expected


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("ngram", "isn't JSON"),
        ("[" * 100_000, "isn't JSON"),
        ('"ngram"', "must be a JSON object"),
        ('{"method": "medusa"}', "the method 'medusa' isn't supported"),
        ('{"method": ["ngram"]}', r"the method \['ngram'\] isn't supported"),
        ('{"model": "a/EAGLE-8B"}', "the method 'eagle' isn't supported"),
        ('{"method": "eagle3"}', "needs a 'model'"),
        ('{"model": 7, "method": "draft_model"}', "model: Expected str"),
        ('{"method": "ngram", "model": "a/small"}', "the field 'model' isn't supported"),
        ('{"method": "none", "num_speculative_tokens": 3}', "takes no other field"),
        ('{"model": "a/small", "draft_tensor_parallel_size": 2}', "'draft_tensor_parallel_size' isn't supported"),
        ('{"rejection_sample_method": "synthetic"}', "'rejection_sample_method' isn't supported"),
        ('{"num_speculative_tokens": 0}', "num_speculative_tokens: Expected int >= 1"),
        ('{"num_speculative_tokens": 1000}', "num_speculative_tokens: Expected int <= "),
        ('{"prompt_lookup_min": 5, "prompt_lookup_max": 2}', "more than prompt_lookup_max"),
    ],
    ids=lambda text: text[:40],
)
def test_what_cannot_be_honoured_is_refused_by_name(config, cause):
    with pytest.raises(CommandError, match=f"^--speculative-config: .*{cause}"):
        options(config)


def test_the_python_engine_takes_a_dictionary_with_paths_in_it():
    given = {"speculative_config": {"model": Path("/models/small")}}
    assert private_options("m", given).speculative_config == Speculation("draft_model", model="/models/small")
    with pytest.raises(EngineError, match="the method 'suffix' isn't supported"):
        private_options("m", {"speculative_config": {"method": "suffix"}})


def test_lookup_is_the_default_and_no_part_of_the_fingerprint():
    default, off = plan(None), plan('{"method": "none"}')
    assert (default.speculation.method, default.draft_tokens > 0, off.draft_tokens) == ("ngram", True, 0)
    assert default.fingerprint == off.fingerprint


def test_a_recurrent_model_starts_without_the_default_and_refuses_what_was_asked_for():
    assert plan(None, "full recurrent").draft_tokens == plan('{"method": "none"}', "recurrent").draft_tokens == 0
    with pytest.raises(StartError, match="Toy has recurrent layers"):
        plan('{"method": "ngram"}', "full recurrent")
