"""Which drafter each method of `--speculative-config` names."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from greenroom.actors.executor.drafters.drafter import Drafter
from greenroom.actors.executor.drafters.forced import Forcing
from greenroom.actors.executor.drafters.ngram import Lookup
from greenroom.actors.runtime.board import Board
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup
from greenroom.messages.speculation import Method
from greenroom.models.runner import Runner
from greenroom.models.vocabulary import load_vocabulary


class Surroundings(NamedTuple):
    """All that a drafter can be made from, in each incarnation of the executor."""

    setup: Setup
    plan: Plan
    board: Board
    target: Runner


DRAFTERS: dict[Method, Callable[[Surroundings], Drafter]] = {
    "ngram": lambda surroundings: Lookup(surroundings.plan.speculation),
}


def open_drafter(surroundings: Surroundings) -> Drafter | None:
    plan = surroundings.plan
    make = DRAFTERS.get(plan.speculation.method)
    if not (make and plan.draft_tokens):
        return None
    folder = Path(plan.folder)  # The vocabulary is loaded with the first grammar, and not before.
    return Forcing(make(surroundings), lambda token: load_vocabulary(folder).piece(token))
