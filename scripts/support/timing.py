"""Timing one call."""

import time
from collections.abc import Callable


def seconds_of(action: Callable[..., object], *arguments: object) -> float:
    start_s = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start_s
