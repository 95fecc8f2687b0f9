"""The executor's side of the arena: opening it for each incarnation, or loading again where there is none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from greenroom.actors.executor.checkpoints import open_checkpoint
from greenroom.actors.runtime.arena import Arena
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import StartError
from greenroom.kernels.device import Device, Memory
from greenroom.kernels.step import Chunk
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup
from greenroom.messages.sampling import Sampling
from greenroom.models.manifest import Manifest
from greenroom.models.processors.processor import Arrays
from greenroom.models.registry import find_device
from greenroom.models.runner import Runner
from greenroom.models.towers.gallery import Supply


def open_runner(setup: Setup, plan: Plan, board: Board, fetch_medium: Callable[[str], Arrays]) -> Runner:
    """Returns one that is warm. It has written to no page that the plan counts, as another executor may be live."""
    with advising_on_memory("starting an executor", "lower --gpu-memory-utilization or --kv-cache-memory-bytes"):
        device, cache = find_device(plan.device), None
        if setup.arena_fds:
            arena = Arena(*setup.arena_fds)
            manifest = Manifest.read(arena.manifest_fd)
            weights = device.store.map(arena.weights_fd, plan.model.weight_bytes, writable=False)
            cache = device.store.map(arena.kv_fd, plan.cache_bytes, writable=True)
        else:
            manifest, weights = _load_again(setup, plan, device, board)
        runner = Runner(
            manifest,
            device,
            weights,
            cache,
            kv_pages=plan.kv_pages + plan.scratch,
            state_slots=plan.state_slots + plan.scratch,
            max_model_len=plan.context_tokens,
            max_step_tokens=plan.most_step_tokens,
            seats=plan.seats,
            adapter_slots=plan.adapter_slots,
            threads=plan.threads,
            progress=board.progress_counter,
            supply=Supply(fetch_medium, plan.step_patches, plan.encoded_tokens),
        )
        runner.warm_up()
        if plan.scratch:  # A real step, for all that torch and the driver set up on first use.
            kinds = (group.kind for group in plan.model.cache_groups)
            tables = [[plan.state_slots] * 2 if kind == "recurrent" else [plan.kv_pages] for kind in kinds]
            runner.run([Chunk([0], 0, tables, Sampling())])
        return runner


@contextmanager
def advising_on_memory(deed: str, advice: str) -> Iterator[None]:
    """torch, Triton and the driver each have their own exceptions for this, but all use the same words."""
    try:
        yield
    except Exception as error:
        if "out of memory" in str(error).lower():
            raise StartError(f"the GPU ran out of memory while {deed}: {advice}") from error
        raise


def _load_again(setup: Setup, plan: Plan, device: Device, board: Board) -> tuple[Manifest, Memory]:
    info = plan.model
    options = replace(setup.options, dtype=info.dtype, quantization=info.quantization)
    checkpoint = open_checkpoint(options, Path(plan.folder), device)
    weights = checkpoint.load_privately(plan.threads, lambda share: board.advance())
    for name in ("weights_digest", "kernel_build", "kernel_path", "fallback"):
        first, found = getattr(info, name), getattr(checkpoint.info, name)
        if first != found:
            raise StartError(f"the server's {name} was {first} and now it is {found}, so the bits would differ")
    if checkpoint.info.draft != info.draft:
        raise StartError("the drafter's checkpoint has changed since the server started")
    return checkpoint.manifest, weights
