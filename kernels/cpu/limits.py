"""What this machine can do at best, for benchmarks to compare with."""

import time
from collections.abc import Callable
from typing import NamedTuple

from greenroom.kernels.cpu import _native

ATTEMPTS = 8


class Limits(NamedTuple):
    read_bytes_per_s: float
    flops_per_s: float


def measure_limits(path: str, threads: int) -> Limits:
    probe = _native.Probe(path, threads)
    return Limits(_best_rate(probe.read_memory), _best_rate(probe.multiply_add))


def _best_rate(work: Callable[[], float]) -> float:
    rates = []
    for _ in range(ATTEMPTS):
        start = time.perf_counter()
        rates.append(work() / (time.perf_counter() - start))
    return max(rates)
