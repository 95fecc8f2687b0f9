"""Choosing a device, sizing its memory, and the check of its bits."""

import os
import sys
from pathlib import Path

import pytest
import structlog
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from greenroom.actors.executor import loader
from greenroom.actors.executor.arena import advising_on_memory
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.planning import GpuBudget, Hardware, make_plan
from greenroom.kernels.device import DeviceError
from greenroom.kernels.triton import chips
from greenroom.messages.cast import Actor
from greenroom.messages.config import Options
from greenroom.messages.control import Setup
from greenroom.models import same_bits
from greenroom.models.errors import ModelError
from greenroom.models.loading import Checkpoint
from greenroom.models.registry import find_device
from greenroom.models.same_bits import gives_same_bits
from tests.checkpoints import tiny_checkpoint
from tests.models.arena import Arena
from tests.toys import toy_plan

MIB = 1 << 20
# One context is 100 pages of 1 MiB.
MODEL = replace(toy_plan().model, dtype="bfloat16", context_tokens=1600, weight_bytes=600 * MIB, page_bytes=MIB)


def plan(available_mib=2000, *, lasting=True, **options):
    hardware = Hardware(16, 1 << 40, "cuda", lasting, GpuBudget(2000 * MIB, available_mib * MIB, 50 * MIB))
    return make_plan(Options(**options), Path(), MODEL, "tokenizer", hardware)


@pytest.mark.parametrize(
    ("settings", "cache_mib"),
    [
        ({}, 1800 - 600 - 2 * 50),
        ({"lasting": False}, 1800 - 600 - 50),
        ({"gpu_memory_utilization": 0.5}, 1000 - 600 - 2 * 50),
        ({"available_mib": 1500}, 1500 - 600 - 2 * 50),
        ({"gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": 1250 * MIB}, 1251),
    ],
)
def test_the_cache_gets_the_share_less_the_weights_and_each_executor(settings, cache_mib):
    assert plan(**settings).cache_bytes == cache_mib * MIB


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        (
            {"gpu_memory_utilization": 0.38},
            ": raise --gpu-memory-utilization, or lower --max-model-len to at most 944$",
        ),
        ({"gpu_memory_utilization": 0.2}, ": raise --gpu-memory-utilization, or .* a smaller model$"),
        ({"available_mib": 750}, ": lower --max-model-len to at most 784$"),
        ({"kv_cache_memory_bytes": 1400 * MIB}, ": lower --kv-cache-memory-bytes$"),
    ],
)
def test_what_cannot_fit_names_a_flag_that_would_help(settings, advice):
    with pytest.raises(StartError, match=f"not enough GPU memory.*{advice}"):
        plan(**settings)


def test_a_gpu_takes_larger_steps_and_overlaps_them():
    assert (plan().step_tokens, plan().step_sequences, plan().seats) == (4096, 256, 256)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory. Tried"), DeviceError("cuMemCreate failed: out of memory (2)")]
)
def test_running_out_of_memory_comes_with_advice_and_other_errors_pass(error):
    with pytest.raises(StartError, match="while trying: lower --it"), advising_on_memory("trying", "lower --it"):
        raise error
    with pytest.raises(DeviceError), advising_on_memory("trying", "lower --it"):
        raise DeviceError("invalid argument")


def test_auto_takes_a_gpu_only_if_torch_finds_one(monkeypatch):
    for found, name in ((False, "cpu"), (True, "cuda")):
        monkeypatch.setattr(torch.cuda, "is_available", lambda found=found: found)
        assert find_device("auto").name == name


def test_a_missing_gpu_or_triton_is_named(monkeypatch):
    find_device("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(chips, "INTERPRETED", False)
    with pytest.raises(ModelError, match="--device cuda needs a GPU, but torch"):
        find_device("cuda")
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ModelError, match=r"needs Triton: .* pip install '\.\[gpu\]'"):
        find_device("cuda")


@pytest.mark.parametrize(
    ("device", "dtype", "quantization", "complaint"),
    [("cpu", "float16", None, "--dtype float16 doesn't run"), ("cuda", "auto", "lossless", "lossless doesn't run")],
)
def test_a_format_that_the_device_lacks_is_refused(tiny_model, device, dtype, quantization, complaint):
    with pytest.raises(ModelError, match=complaint):
        Checkpoint(tiny_model, dtype, quantization, find_device(device))


def test_one_wide_matrix_does_not_double_a_checkpoint_on_a_gpu(tmp_path):
    file = tiny_checkpoint(tmp_path, dtype="float16") / "model.safetensors"
    wide = "model.layers.0.mlp.up_proj.weight"
    save_file({name: x.float() if name == wide else x.clone() for name, x in load_file(file).items()}, file)
    dtypes = [Checkpoint(tmp_path, "auto", None, find_device(name)).info.dtype for name in ("cuda", "cpu")]
    assert dtypes == ["float16", "float32"]


def test_the_hosts_weights_cannot_be_written_once_they_are_sealed():
    store = find_device("cpu").store
    with os.fdopen(store.create("weights", 1), "wb", buffering=0) as file:
        file.write(b"before")
        store.seal(file.fileno())
        for change in (lambda: file.write(b"after"), lambda: file.truncate(1), lambda: file.truncate(1 << 30)):
            with pytest.raises(PermissionError):
                change()


@pytest.mark.parametrize("passes", [True, False])
def test_a_chip_that_fails_the_same_bits_check_is_served_with_a_warning(tiny_model, monkeypatch, passes):
    monkeypatch.setattr(same_bits, "gives_same_bits", lambda *_: passes)
    monkeypatch.setenv(loader.PRIVATE_VARIABLE, "1")
    options = Options(device="cuda", max_model_len=16, max_num_batched_tokens=16, kv_cache_memory_bytes=MIB)
    with structlog.testing.capture_logs() as logs:
        plan, _ = loader.load(Setup(Actor.EXECUTOR, "", options, str(tiny_model)), Board(), lambda news: None)
    assert plan.device == "cuda"
    assert any("same-tokens check failed" in line["event"] for line in logs) is not passes


class Drifting:
    """A runner whose scores are a hair off in steps of one kind."""

    def __init__(self, runner, when):
        self.info, self.limits, self._runner, self._when = runner.info, runner.limits, runner, when

    def run(self, chunks):
        *others, pick = self._runner.run(chunks)
        scores = [replace(score, chosen=score.chosen + 1e-6 * self._when(chunks)) for score in pick.scores]
        return [*others, pick._replace(scores=tuple(scores))]


def test_the_same_bits_check_passes_the_cpu_and_notices_a_drift_in_any_kind_of_step(tiny_model):
    with Arena(tiny_model) as arena:
        runner = arena.runner(max_model_len=300, max_step_tokens=256)
        assert gives_same_bits(runner, 64)
        for when in (
            lambda chunks: len(chunks) == 1 == len(chunks[0].tokens),
            lambda chunks: 8 < len(chunks) < 32,
            lambda chunks: len(chunks) == 64,
            lambda chunks: 16 < len(chunks[0].tokens) < 40,
        ):
            assert not gives_same_bits(Drifting(runner, when), 64)
