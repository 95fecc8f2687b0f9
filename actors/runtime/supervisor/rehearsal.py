"""A server's start with no process in it: the real repertory shares out the memory, and the real planner sizes."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.planning import Hardware, make_claim, make_plan
from greenroom.actors.runtime.supervisor.house import for_replica
from greenroom.actors.runtime.supervisor.repertory import Allow, Booking, Order, Repertory, Start
from greenroom.messages.config import Options
from greenroom.messages.model import ModelInfo
from greenroom.messages.plan import Plan


class Sized(NamedTuple):
    options: Options
    model: ModelInfo
    hardware: Hardware  # That of its first replica.


def rehearse(models: Sequence[Sized]) -> dict[str, Plan | str]:
    """For each model's name, a plan, or why one of its replicas has none. One that unloads is asked for in its turn."""
    casts = [_replica(model, number) for model in models for number in range(model.options.data_parallel_size)]
    repertory = Repertory([cast.options for cast in casts])
    booked = dict(zip(repertory.bookings, casts, strict=True))
    outcomes: dict[str, Plan | str] = {}
    for wanted in ([], *([model.options.name] for model in models if model.options.unloads)):
        while orders := repertory.review(wanted, 0.0):
            for order in orders:
                name = order.booking.options.name
                outcome = _obey(repertory, order, booked[order.booking])
                if outcome and not isinstance(outcomes.get(name), str):
                    outcomes[name] = outcome
    return outcomes


def _replica(model: Sized, number: int) -> Sized:
    options, gpu = model.options, model.hardware.gpu
    gpu = gpu and gpu._replace(numbers=tuple(first + number * len(gpu.numbers) for first in gpu.numbers))
    return Sized(for_replica(options, number), model.model, model.hardware._replace(gpu=gpu))


def _obey(repertory: Repertory, order: Order, cast: Sized) -> Plan | str | None:
    try:
        if isinstance(order, Start):
            repertory.claimed(order.booking, make_claim(*cast))
            return None
        if isinstance(order, Allow):
            return _load(repertory, order.booking, cast, order.total_bytes)
        problem = order.problem
    except StartError as error:
        problem = str(error)
    repertory.ended(order.booking, 0.0, problem)
    return problem


def _load(repertory: Repertory, booking: Booking, cast: Sized, allowed_bytes: int) -> Plan:
    plan = make_plan(cast.options, Path(), cast.model, "", cast.hardware._replace(allowed_bytes=allowed_bytes))
    repertory.sized(booking, plan.cache_bytes)
    repertory.opened(booking, 0.0)
    return plan
