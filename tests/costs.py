"""What some work costs a server's actors, in CPU time and memory. Neither depends much on what else is running."""

import re
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

MOST_REFUSAL_S = 3.0
MOST_REFUSAL_MIB = 300


@dataclass
class Costs:
    """By actor."""

    seconds: dict = field(default_factory=dict)  # With those of the children that it has waited for.
    mib: dict = field(default_factory=dict)  # How far its peak rose above what it had at the start.


@contextmanager
def costs(pids):
    """They are filled in when the block ends."""
    for pid in pids.values():
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # Resets the peak.
    spent, before = Costs(), {actor: (cpu_seconds(pid), memory_mib(pid, "VmRSS")) for actor, pid in pids.items()}
    yield spent
    for actor, pid in pids.items():
        spent.seconds[actor] = cpu_seconds(pid) - before[actor][0]
        spent.mib[actor] = max(0, memory_mib(pid, "VmHWM") - before[actor][1])


@contextmanager
def cheaply(server, most_s=MOST_REFUSAL_S):
    """For a refusal, which only these two have a part in."""
    with costs({actor: pid for actor, pid in server.pids().items() if actor in ("gateway", "tokenizer")}) as spent:
        yield
    assert sum(spent.seconds.values()) < most_s and sum(spent.mib.values()) < MOST_REFUSAL_MIB, spent


def cpu_seconds(pid):
    times = psutil.Process(pid).cpu_times()
    clock = ~pid << 3 | 2  # As clock_getcpuclockid gives. /proc counts only hundredths of a second.
    return time.clock_gettime(clock) + times.children_user + times.children_system


def memory_mib(pid, name):
    return int(re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024
