"""How many cores and how much memory this process may really use, inside a container or not."""

import os
import resource
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def usable_cores(root: Path = _ROOT) -> int:
    cores = len(os.sched_getaffinity(0))
    for folder in _cgroups(root, "cpu"):
        quota = _numbers(folder / "cpu.max") or [
            *_numbers(folder / "cpu.cfs_quota_us"),
            *_numbers(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2:  # With no quota, the first word is "max" or -1.
            cores = min(cores, max(1, quota[0] // quota[1]))
    return cores


def available_bytes(root: Path = _ROOT) -> int:
    available = _table(root / "proc/meminfo")["MemAvailable:"] * 1024
    for folder in _cgroups(root, "memory"):
        limit = _numbers(folder / "memory.max") or _numbers(folder / "memory.limit_in_bytes")
        used = _numbers(folder / "memory.current") or _numbers(folder / "memory.usage_in_bytes") or [0]
        if limit:
            stat = _table(folder / "memory.stat")
            prefix = "total_" if "total_inactive_file" in stat else ""  # Version 1 counts descendants apart.
            reclaimable = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
            available = min(available, max(0, limit[0] - used[0] + reclaimable))
    return available


def most_descriptors() -> int:
    """What a server raises its soft limit on open files to."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    return max(soft, min(hard, 1 << 16))


def proportional_bytes(pid: int) -> int:
    """A process's memory, with shared pages divided among those who map them (PSS). 0 if it has gone."""
    return _table(Path(f"/proc/{pid}/smaps_rollup")).get("Pss:", 0) * 1024


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, since a limit on any of them binds."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            own = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (own, *own.parents))


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    return [int(word) for word in _read(path).split() if word.isdigit()]


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _read(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}
