"""The executor's side of the arena: opening it for each incarnation, or loading again where there is none."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from greenroom.actors.executor.checkpoints import open_checkpoint
from greenroom.actors.executor.mover import DeviceMover, RankFrames
from greenroom.actors.executor.ranks import meet, take_device
from greenroom.actors.runtime.arena import Arena
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.media import MediaStore
from greenroom.actors.runtime.store import Store
from greenroom.kernels.device import Device, Memory
from greenroom.kernels.peers import Peers
from greenroom.kernels.step import Chunk
from greenroom.messages.control import Setup
from greenroom.messages.layout import Rank
from greenroom.messages.plan import Plan
from greenroom.messages.sampling import Sampling
from greenroom.models.manifest import Manifest
from greenroom.models.processors.processor import Arrays
from greenroom.models.registry import find_device
from greenroom.models.runner import Runner
from greenroom.models.towers.gallery import Supply


class Workplace(NamedTuple):
    """What one rank runs with."""

    runner: Runner
    mover: DeviceMover
    peers: Peers


def open_rank(setup: Setup, whole: Plan, board: Board) -> Workplace:
    """Returns once every rank of the layout has called it."""
    plan, device = whole.of_rank(setup.rank.number), take_device(setup, whole.device)
    peers, media = meet(setup, device), MediaStore(Store(Path(setup.run_folder)), whole.fingerprint)
    runner = _open_runner(setup, plan, device, peers, board, media.fetch)
    frames = RankFrames(setup.frames_fd, whole, setup.rank.number)
    return Workplace(runner, DeviceMover(runner.blueprint.cache.memory, frames, plan), peers)


def open_for_replay(setup: Setup, plan: Plan, board: Board, fetch_medium: Callable[[str], Arrays]) -> Runner:
    """It has the whole model, whatever layout the recording was made in."""
    alone = replace(setup, arena_fds=(), rank=Rank())
    return _open_runner(alone, plan.of_rank(0), find_device(plan.device), Peers(), board, fetch_medium)


def _open_runner(
    setup: Setup, plan: Plan, device: Device, peers: Peers, board: Board, fetch_medium: Callable[[str], Arrays]
) -> Runner:
    """Returns one that is warm. It has written to no page that the plan counts, as another executor may be live."""
    with advising_on_memory("starting an executor", "lower --gpu-memory-utilization or --kv-cache-memory-bytes"):
        cache = None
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
            peers=peers,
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
    checkpoint = open_checkpoint(options, Path(plan.folder), device, setup.rank)
    weights = checkpoint.load_privately(plan.threads, lambda share: board.advance())
    alike = setup.rank.layout == plan.layout  # The digests are of what each rank read.
    for name in ("weights_digest",) * alike + ("kernel_build", "kernel_path", "fallback"):
        first, found = getattr(info, name), getattr(checkpoint.info, name)
        if first != found:
            raise StartError(f"the server's {name} was {first} and now it is {found}, so the bits would differ")
    if alike and checkpoint.info.draft != info.draft:
        raise StartError("the drafter's checkpoint has changed since the server started")
    return checkpoint.manifest, weights
