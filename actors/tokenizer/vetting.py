"""Trying whether a client's grammar compiles, within limits."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

from greenroom.actors.tokenizer.apart import run_apart
from greenroom.messages.plan import Plan
from greenroom.messages.steps import Grammar
from greenroom.models.grammar import GrammarError, load_grammars

MAX_COMPILE_S = 10  # Of CPU time, so that load doesn't decide what is refused.
MAX_COMPILE_BYTES = 2 << 30


@lru_cache(64)  # An agent sends the same tools on every turn.
def vet(plan: Plan, grammar: Grammar) -> None:
    grammars = load_grammars(Path(plan.folder), plan.model.vocab_size, grammar.eos_ids)
    try_apart(lambda: grammars.check(grammar.source))


def try_apart(check: Callable[[], None], most_s: int = MAX_COMPILE_S) -> None:
    """Raises the check's GrammarError, or another if it crashes or takes too long."""
    run_apart(check, GrammarError, "The constraint is too complex: compiling it", most_s, MAX_COMPILE_BYTES)
