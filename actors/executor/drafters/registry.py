"""Which drafter each method of `--speculative-config` names."""

from collections.abc import Callable
from pathlib import Path

from greenroom.actors.executor.drafters.drafter import Drafter
from greenroom.actors.executor.drafters.forced import Forcing
from greenroom.actors.executor.drafters.head import HeadDrafter
from greenroom.actors.executor.drafters.model import DraftModel
from greenroom.actors.executor.drafters.ngram import Lookup
from greenroom.messages.plan import Plan
from greenroom.messages.speculation import Method, Speculation
from greenroom.models.runner import Runner
from greenroom.models.vocabulary import load_vocabulary

DRAFTERS: dict[Method, Callable[[Speculation, Runner], Drafter]] = {
    "ngram": lambda speculation, target: Lookup(speculation),
    "draft_model": lambda speculation, target: DraftModel(target),
    "eagle3": lambda speculation, target: HeadDrafter(target),
    "mtp": lambda speculation, target: HeadDrafter(target),
}


def open_drafter(plan: Plan, target: Runner) -> Drafter | None:
    if not plan.draft_tokens:
        return None
    folder = Path(plan.folder)  # The vocabulary is loaded with the first grammar, and not before.
    drafter = DRAFTERS[plan.speculation.method](plan.speculation, target)
    return Forcing(drafter, lambda token: load_vocabulary(folder).piece(token))
