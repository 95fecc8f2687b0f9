"""The executor's side of the arena: filling it once, and mapping it for each incarnation."""

import os
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from greenroom.actors.runtime.arena import Arena, seal
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.machine import available_bytes, usable_cores
from greenroom.actors.runtime.planning import make_plan
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup
from greenroom.models.hub import tokenizer_digest
from greenroom.models.loading import Checkpoint
from greenroom.models.runner import Runner


def load(setup: Setup, on_progress: Callable[[float], None]) -> Plan:
    """Size everything, then pack the weights into the arena. This happens once in a server's life."""
    folder = Path(setup.folder)
    checkpoint = Checkpoint(folder, setup.options.dtype, setup.options.quantization)
    plan = make_plan(
        setup.options, folder, checkpoint.info, tokenizer_digest(folder), available_bytes(), usable_cores()
    )
    _fill(setup, plan, checkpoint, on_progress)
    return plan


def load_again(setup: Setup, plan: Plan) -> Setup:
    """Make an arena like that of a server which is gone."""
    checkpoint = Checkpoint(Path(plan.folder), plan.model.dtype, plan.model.quantization)
    for name in ("weights_digest", "kernel_build", "kernel_path"):
        recorded, found = getattr(plan.model, name), getattr(checkpoint.info, name)
        if recorded != found:
            raise StartError(f"the recording's {name} is {recorded} and here it is {found}, so the bits would differ")
    arena = Arena.create()
    setup = replace(setup, weights_fd=arena.weights_fd, kv_fd=arena.kv_fd)
    _fill(setup, plan, checkpoint, lambda share: None)
    return setup


def open_runner(setup: Setup, plan: Plan, board: Board) -> Runner:
    return Runner(
        weights_fd=setup.weights_fd,
        kv_fd=setup.kv_fd,
        kv_pages=plan.kv_pages,
        state_slots=plan.state_slots,
        max_model_len=plan.context_tokens,
        max_step_tokens=plan.step_tokens,
        threads=plan.threads,
        progress=board.progress_counter,
    )


def _fill(setup: Setup, plan: Plan, checkpoint: Checkpoint, on_progress: Callable[[float], None]) -> None:
    checkpoint.load(setup.weights_fd, plan.threads, on_progress)
    seal(setup.weights_fd)
    os.ftruncate(setup.kv_fd, plan.model.cache_bytes(plan.kv_pages, plan.state_slots))
