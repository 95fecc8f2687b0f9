"""What this machine can do at best, for benchmarks to compare with."""

import time
from collections.abc import Callable
from typing import NamedTuple

from greenroom.kernels.cpu import _native

ATTEMPTS = 8


class Limits(NamedTuple):
    read_bytes_per_s: float
    flops_per_s: float  # In bfloat16 pairs where the path has them, and otherwise in float32.


class Meter:
    """Keep one to measure again and again: making and freeing its gigabyte is slow, and slows what is timed next."""

    def __init__(self, path: str, threads: int) -> None:
        self._probe = _native.Probe(path, threads)

    def measure(self) -> Limits:
        flops_per_s = _best_rate(self._probe.multiply_add)  # First, as bandwidth goes stale sooner.
        return Limits(_best_rate(self._probe.read_memory), flops_per_s)


def _best_rate(work: Callable[[], float]) -> float:
    rates = []
    for _ in range(ATTEMPTS):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)
