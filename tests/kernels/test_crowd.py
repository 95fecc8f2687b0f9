"""Pools that share cores with another model's."""

from pathlib import Path

import torch

from greenroom.actors.runtime.supervisor import crowding
from greenroom.kernels.cpu.paths import runnable_paths
from greenroom.kernels.step import Chunk
from greenroom.messages.config import Options
from tests.kernels.programs import packed, program


def test_executors_are_a_crowd_only_while_they_have_more_threads_than_cores(monkeypatch):
    monkeypatch.setattr(crowding, "usable_cores", lambda: 4)
    crowd = crowding.Crowd()
    for casts, crowded in (
        ([Options()], False),
        ([Options(), Options(threads=1)], True),
        ([Options(threads=8)], False),
        ([Options(threads=2, tensor_parallel_size=3)], True),
        ([Options(threads=2)] * 2, False),
    ):
        crowd.count(casts)
        assert any(Path(crowd.variables[crowding.VARIABLE]).read_bytes()[8:]) == crowded


def test_two_pools_count_their_work_in_one_place_and_lose_no_tile(monkeypatch):
    monkeypatch.setattr(crowding, "usable_cores", lambda: 2)
    (crowd := crowding.Crowd()).count([Options(), Options()])
    ((name, path),) = crowd.variables.items()
    monkeypatch.setenv(name, path)
    programs, totals = [program(runnable_paths()[0], 3, threads=3) for _ in range(2)], []
    for ops in programs:
        totals.append(torch.zeros(3, 700))
        for _ in range(50):
            ops.matmul(torch.ones(3, 4), packed(torch.ones(700, 4)), add_to=totals[-1])
    for ops in programs * 5:
        ops.run([Chunk([0] * 3, 0, [], None)])
    assert all(total.eq(1000).all() for total in totals)
    assert int.from_bytes(Path(path).read_bytes()[:8], "little") >= 500
