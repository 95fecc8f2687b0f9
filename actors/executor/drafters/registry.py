"""Which drafter each method of `--speculative-config` names."""

from collections.abc import Callable
from typing import NamedTuple

from greenroom.actors.executor.drafters.drafter import Drafter
from greenroom.actors.runtime.board import Board
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup
from greenroom.messages.speculation import Method
from greenroom.models.runner import Runner


class Surroundings(NamedTuple):
    """All that a drafter can be made from, in each incarnation of the executor."""

    setup: Setup
    plan: Plan
    board: Board
    target: Runner


DRAFTERS: dict[Method, Callable[[Surroundings], Drafter]] = {}


def open_drafter(surroundings: Surroundings) -> Drafter | None:
    plan = surroundings.plan
    make = DRAFTERS.get(plan.speculation.method)
    return make(surroundings) if make and plan.draft_tokens else None
