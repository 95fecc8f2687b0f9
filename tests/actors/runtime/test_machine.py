import os

import pytest

from greenroom.actors.runtime.machine import available_bytes, proportional_bytes, usable_cores

GIB = 1 << 30
V1 = "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc\n"
V2 = "0::/pod/container\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Makes a host of 64 cores with 100 GiB free, given /proc/self/cgroup and the files under /sys/fs/cgroup."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))

    def make(membership, files):
        proc = {"proc/self/cgroup": membership, "proc/meminfo": f"MemFree: 5 kB\nMemAvailable: {100 << 20} kB\n"}
        for name, content in (proc | {f"sys/fs/cgroup/{name}": files[name] for name in files}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n".replace("\n\n", "\n").lstrip())
        return tmp_path

    return make


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 64),
        (V2, {"pod/container/cpu.max": "max 100000"}, 64),
        (V2, {"pod/container/cpu.max": "200000 100000"}, 2),
        (V2, {"pod/container/cpu.max": "800000 100000", "pod/cpu.max": "250000 100000"}, 2),
        (V2, {"pod/container/cpu.max": "10000 100000"}, 1),
        (V2, {"pod/container/cpu.max": "10000000 100000"}, 64),
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        (V1, {"cpu/docker/abc/cpu.cfs_quota_us": -1, "cpu/docker/abc/cpu.cfs_period_us": 100000}, 64),
        (V1, {"cpu/docker/abc/cpu.cfs_quota_us": 100000, "cpu/docker/abc/cpu.cfs_period_us": 50000}, 2),
        (
            V1,
            {"cpu/cpu.cfs_quota_us": 200000, "cpu/cpu.cfs_period_us": 100000},
            2,
        ),  # Docker mounts its own as the root.
    ],
)
def test_the_cores_are_the_fewest_that_the_mask_or_any_quota_allows(host, membership, files, cores):
    assert usable_cores(host(membership, files)) == cores


@pytest.mark.parametrize(
    ("membership", "files", "gib"),
    [
        ("", {}, 100),
        (V2, {"pod/container/memory.max": "max", "pod/container/memory.current": GIB}, 100),
        (V2, {"pod/container/memory.max": 8 * GIB, "pod/container/memory.current": GIB}, 7),
        (V2, {"pod/container/memory.max": 8 * GIB, "pod/memory.max": 9 * GIB, "pod/memory.current": 6 * GIB}, 3),
        (V2, {"memory.max": 4 * GIB, "memory.current": 4 * GIB, "memory.stat": f"inactive_file {GIB}\nshmem 9"}, 1),
        (V2, {"memory.max": GIB, "memory.current": 2 * GIB}, 0),
        (V1, {"memory/memory.limit_in_bytes": 9223372036854771712, "memory/memory.usage_in_bytes": GIB}, 100),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": 8 * GIB,
                "memory/memory.usage_in_bytes": 6 * GIB,
                "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}\ntotal_active_file {2 * GIB}",
            },
            5,
        ),
    ],
)
def test_memory_is_the_least_that_any_limit_leaves_and_the_page_cache_counts_as_free(host, membership, files, gib):
    assert available_bytes(host(membership, files)) == gib * GIB


def test_a_process_that_has_gone_uses_no_memory():
    assert proportional_bytes(os.getpid()) > 1 << 20
    assert proportional_bytes(1 << 30) == 0
