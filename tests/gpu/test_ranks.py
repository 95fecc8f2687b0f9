"""Ranks and replicas on GPUs. The tests with servers need GREENROOM_TEST_THOROUGH=1."""

import os
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from greenroom.actors.executor import ranks
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.planning import GpuBudget, Hardware, add_up, least_of, make_claim, make_plan
from greenroom.kernels.triton.chips import INTERPRETED
from greenroom.kernels.triton.sizes import ladder
from greenroom.messages.cast import Actor
from greenroom.messages.config import Options
from greenroom.messages.control import Setup
from tests.chaos.workload import calm_answers
from tests.checkpoints import tiny_checkpoint
from tests.ranks import on_ranks
from tests.servers import serve, wait_until
from tests.toys import toy_plan

MIB = 1 << 20
TWO_BY_TWO = Options(tensor_parallel_size=2, data_parallel_size=2)
STAGES = Options(pipeline_parallel_size=2, max_model_len=160)
MODEL = replace(toy_plan().model, context_tokens=1600)
SHARES = [
    replace(MODEL, weight_bytes=300 * MIB, page_bytes=2 * MIB),
    replace(MODEL, weight_bytes=500 * MIB, page_bytes=MIB),
]
COMMON = {"max_tokens": 4, "ignore_eos": True, "logprobs": 1}
BODIES = {
    "long": {"prompt": list(range(10, 24)), "temperature": 0, **COMMON},
    "short": {"prompt": [5], "seed": 1, **COMMON},
}


def visible_to(monkeypatch, options, replica, number, *, gpus, visible=None):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(ranks, "find_device", lambda choice: os.environ.get("CUDA_VISIBLE_DEVICES"))
    setup = Setup(Actor.EXECUTOR, "", options, "", replica=replica, rank=options.layout.ranks_of()[number])
    return ranks.take_device(setup, options.device)


def test_each_rank_of_each_replica_has_another_gpu_first_and_still_sees_the_rest(monkeypatch):
    places = [(replica, number) for replica in range(2) for number in range(2)]
    found = [visible_to(monkeypatch, TWO_BY_TWO, *place, gpus=4, visible="7,GPU-ab,2,5") for place in places]
    assert found == ["7,GPU-ab,2,5", "GPU-ab,7,2,5", "2,7,GPU-ab,5", "5,7,GPU-ab,2"]
    assert visible_to(monkeypatch, Options(), 2, 0, gpus=3) == "2,0,1"
    assert visible_to(monkeypatch, Options(), 0, 0, gpus=3) is None


@pytest.mark.parametrize(("options", "replica", "needed"), [(TWO_BY_TWO, 0, 4), (Options(), 3, 4)])
def test_too_few_gpus_are_refused_with_how_many_it_takes(monkeypatch, options, replica, needed):
    with pytest.raises(StartError, match=f"a GPU of its own, which makes {needed}, but only 3 can be seen"):
        visible_to(monkeypatch, options, replica, 0, gpus=3)
    assert visible_to(monkeypatch, replace(options, device="cpu"), replica, 0, gpus=3) is None


def test_the_host_holds_all_the_shares_and_a_gpu_only_its_own():
    whole = add_up(SHARES, STAGES.layout.ranks_of()[0])
    budgets = [GpuBudget(2000 * MIB, free * MIB, 50 * MIB, (0, 1)) for free in (2000, 1602)]
    gpus = least_of([Hardware(16, 1 << 40, "cuda", True, budget) for budget in budgets])
    plan = make_plan(STAGES, Path(), whole, "", gpus)
    assert plan.kv_pages == (1602 - 500 - 2 * 50) // 2 - plan.scratch
    assert [plan.of_rank(number).cache_bytes for number in range(2)] == [1002 * MIB, 501 * MIB]
    assert make_claim(STAGES, whole, gpus).gpus == (0, 1)
    with pytest.raises(StartError, match=r"the weights need 800\.0 MiB, the KV cache 30\.0 MiB"):
        make_plan(STAGES, Path(), whole, "", Hardware(16, 1200 * MIB))


def test_replicas_that_share_experts_capture_the_same_sizes_though_their_memory_seats_unequal_numbers():
    options, hybrid = Options(data_parallel_size=2, enable_expert_parallel=True), replace(SHARES[1], slot_bytes=8 * MIB)
    gpus = [Hardware(16, 1 << 40, "cuda", True, GpuBudget(9000 * MIB, free * MIB, 0)) for free in (6000, 5000)]
    alone = [make_plan(options, Path(), hybrid, "", gpu) for gpu in gpus]
    agreed = on_ranks(options.layout, lambda peers: ranks.with_common_steps(peers, alone[peers.rank.replica]))
    roomy, tight = (ladder(plan.most_step_tokens, plan.seats) for plan in alone)
    assert roomy != tight
    assert [ladder(plan.most_step_tokens, plan.seats) for plan in agreed] == [tight, tight]


def test_ranks_on_unlike_chips_are_refused():
    with pytest.raises(StartError, match="need GPUs of one kind"):
        add_up([SHARES[0], replace(SHARES[1], kernel_build="another product's")], STAGES.layout.ranks_of()[0])


@pytest.fixture(scope="module")
def serve_on_gpus(tmp_path_factory, stand_in):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 260, "head_dim": 16, "num_attention_heads": 2}
    folder = tiny_checkpoint(tmp_path_factory.mktemp("tiny"), dtype="float16", **sizes)
    flags, env = ["--device", "cuda", "--max-model-len", 20, "--max-num-seqs", 2, "--max-num-batched-tokens", 16], {}
    if INTERPRETED:
        flags += ["--gpu-memory-utilization", 0.25, "--hang-timeout", 60]
        path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("stand_in")), os.getenv("PYTHONPATH")]))
        env = {"STAND_IN": str(stand_in), "PYTHONPATH": path}
    elif torch.cuda.device_count() < 2:
        pytest.skip("it takes two GPUs")
    return lambda *layout: serve(folder, *flags, *layout, env=env)


@pytest.mark.thorough
@pytest.mark.parametrize("flag", ["--tensor-parallel-size", "--pipeline-parallel-size", "--data-parallel-size"])
def test_two_gpus_give_the_same_answers_alone_together_and_after_a_kill(serve_on_gpus, flag):
    with serve_on_gpus(flag, 2) as server:
        calm = calm_answers(server, BODIES)
        second = server.replica(1) if flag == "--data-parallel-size" else server.rank(1)
        standby = wait_until(lambda: second.rows().get("executor_standby"), "a standby").pid
        second.kill("executor")
        assert {name: calm_answers(server, {name: body})[name] for name, body in BODIES.items()} == calm
        assert second.pids()["executor"] == standby
        assert "same-tokens check failed" not in server.log
