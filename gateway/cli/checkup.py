"""What `greenroom doctor` says of the machine and the settings, whatever the checkpoint."""

import os
import platform
import resource
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import PackageNotFoundError, version
from itertools import product
from typing import NamedTuple

from greenroom.actors.runtime.adapters import read_modules
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.findings import Findings
from greenroom.actors.runtime.machine import available_bytes, most_descriptors, usable_cores
from greenroom.actors.runtime.placing.placer import NEEDS_RAY
from greenroom.actors.runtime.planning import size
from greenroom.actors.runtime.supervisor.house import for_replica
from greenroom.actors.runtime.supervisor.preparing import with_its_template
from greenroom.actors.runtime.supervisor.stocking import with_real_lora_folder
from greenroom.gateway.http.access import Access
from greenroom.gateway.tracing.switch import choose_parts
from greenroom.kernels.cpu.paths import PATH_VARIABLE, runnable_paths
from greenroom.messages.config import Options
from greenroom.models.dialects.dialect import Dialect
from greenroom.models.errors import ModelError

EXTRAS = {
    "gpu": ("triton",),
    "images": ("pillow",),
    "video": ("av", "pillow"),
    "audio": ("av",),
    "bench": ("matplotlib",),
    "ray": ("ray",),
    "tracing": ("opentelemetry-exporter-otlp", "opentelemetry-sdk"),
}


class Line(NamedTuple):
    topic: str
    text: str


def warning(text: str) -> Line:
    return Line("warning", text)


def error(text: str) -> Line:
    """Something that would stop the server."""
    return Line("error", text)


def check_machine(models: Sequence[Options], findings: Findings) -> Iterator[Line]:
    python = platform.python_version()
    yield Line("greenroom", f"{version('greenroom')}, with Python {python} and torch {findings.torch_version}")
    if findings.hardware:
        yield Line("device", findings.device)
        yield from _kernels(findings)
    yield from _threads(models)
    yield from _memory(models[0], findings)
    yield from _open_files(models[0])
    yield from _extras(models[0])
    yield from _settings(models)


def _kernels(findings: Findings) -> Iterator[Line]:
    path, runnable = findings.kernel_path, runnable_paths()
    if path not in runnable:
        yield Line("kernel path", path)
        return
    why = f"as {PATH_VARIABLE} says, of" if os.getenv(PATH_VARIABLE) else "the fastest of"
    yield Line("kernel path", f"{path}, {why} those that this CPU runs: {', '.join(runnable)}")
    if path == "portable":
        yield warning("the portable kernels are slow: the others need AVX2, or NEON with dot products")


def _threads(models: Sequence[Options]) -> Iterator[Line]:
    cores, allowed, present = usable_cores(), len(os.sched_getaffinity(0)), os.cpu_count()
    if cores < allowed:
        yield Line("cores", f"{cores} of {present}, by the cgroup's CPU quota")
    else:
        yield Line(
            "cores", f"{cores} of {present}, by the affinity mask" if cores != present else f"{cores}, all of them"
        )
    for options in models:
        threads = for_replica(options, 0).threads or cores
        executors = options.data_parallel_size * options.layout.cast_ranks
        each = f" for each of {executors} executors" * (executors > 1)
        why = "as --threads says" if options.threads else "which share the cores" if each else "one for each core"
        yield Line("threads", f"{threads}{each}, {why}" + f" ({options.name})" * (len(models) > 1))
        if threads * executors > cores:
            yield warning(f"{threads * executors} threads will take turns on {cores} cores, which slows each step")


def _memory(server: Options, findings: Findings) -> Iterator[Line]:
    hardware = findings.hardware
    available = size(hardware.available_bytes if hardware else available_bytes())
    total = size(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    budget = f", and a budget of {size(server.memory_budget_bytes)}" if server.memory_budget_bytes else ""
    yield Line("memory", f"{available} available of {total}, any cgroup limit counted{budget}")
    if gpu := hardware and hardware.gpu:
        yield Line("GPU memory", f"{size(gpu.available_bytes)} available of {size(gpu.total_bytes)}")


def _open_files(server: Options) -> Iterator[Line]:
    most, (soft, hard) = most_descriptors(), resource.getrlimit(resource.RLIMIT_NOFILE)
    yield Line("open files", f"{most:,} for the server. The soft limit is {soft:,} and the hard one {hard:,}")
    if most < server.max_num_queued_reqs:
        yield warning(
            "each stream is an open file, so clients will get a 503 before the queue is full: "
            "raise the hard limit with ulimit -Hn, LimitNOFILE or docker's --ulimit nofile"
        )


def _extras(server: Options) -> Iterator[Line]:
    installed = [name for name, packages in EXTRAS.items() if all(map(_is_installed, packages))]
    missing = [name for name in EXTRAS if name not in installed]
    yield Line("extras", (", ".join(installed) or "none") + f". Not installed: {', '.join(missing)}" * bool(missing))
    if server.ray_address and "ray" in missing:
        yield error(NEEDS_RAY)


def _settings(models: Sequence[Options]) -> Iterator[Line]:
    """Those of a start's own checks that leave nothing behind. Models that share a fault report it once."""
    checks: list[Callable[[Options], object]] = [
        Access,
        with_real_lora_folder,
        with_its_template,
        lambda one: read_modules(one.lora_modules),
        lambda one: Dialect.detect("", {}, tool_parser=one.tool_call_parser, reasoning_parser=one.reasoning_parser),
        lambda one: choose_parts(one)().close(),
    ]
    refusals: dict[str, None] = {}
    for check, options in product(checks, models):
        try:
            check(options)
        except (StartError, ModelError) as refusal:
            refusals[str(refusal)] = None
    return map(error, refusals)


def _is_installed(package: str) -> bool:
    try:
        return bool(version(package))
    except PackageNotFoundError:
        return False
