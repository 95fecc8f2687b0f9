import time

import psutil
import pytest
import torch

from greenroom.kernels.cpu.paths import PATH_VARIABLE, choose_path, runnable_paths
from greenroom.kernels.step import Chunk
from tests.kernels.programs import computed, packed, program, same_bits


def test_more_threads_than_cores_do_every_tile_exactly_once():
    path, x, weight = runnable_paths()[0], torch.ones(3, 4), packed(torch.ones(700, 4))

    def record(ops):
        total = torch.zeros(3, 700)
        for _ in range(500):
            ops.matmul(x, weight, add_to=total)
        return total

    assert same_bits(computed(path, 3, record, threads=7), torch.full((3, 700), 2000.0))


def test_an_idle_pool_goes_to_sleep():
    def thread_ids():
        return {thread.id for thread in psutil.Process().threads()}

    before = thread_ids()
    ops = program(runnable_paths()[0], 1, threads=3)
    workers = thread_ids() - before
    ops.matmul(torch.ones(1, 4), packed(torch.ones(700, 4)))
    ops.run([Chunk([0], 0, [], None)])
    assert len(workers) == 2
    deadline = time.monotonic() + 60
    while any(psutil.Process(worker).status() != psutil.STATUS_SLEEPING for worker in workers):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_unknown_path_is_refused_by_name(monkeypatch):
    monkeypatch.setenv(PATH_VARIABLE, "sparc")
    with pytest.raises(ValueError, match=r"'sparc', but this machine can run only .*portable"):
        choose_path()
