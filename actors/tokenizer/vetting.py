"""Trying a client's grammar in a process of its own, since a thread that never ends can't be stopped."""

import os
import resource
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NoReturn

from greenroom.actors.runtime.prctl import signal_when_parent_dies
from greenroom.messages.config import Plan
from greenroom.messages.steps import Grammar
from greenroom.models.grammar import GrammarError, load_grammars

MAX_COMPILE_S = 10  # Of CPU time, so that load doesn't decide what is refused.
MAX_COMPILE_BYTES = 2 << 30
_PATIENCE_S = 300


@lru_cache(64)  # An agent sends the same tools on every turn.
def vet(plan: Plan, grammar: Grammar) -> None:
    grammars = load_grammars(Path(plan.folder), plan.model.vocab_size, grammar.eos_ids)
    try_apart(lambda: grammars.check(grammar.source))


def try_apart(check: Callable[[], None], most_s: int = MAX_COMPILE_S) -> None:
    """Raises the check's GrammarError, or another if it crashes or takes too long."""
    reading, writing = os.pipe()
    try:
        if not (pid := os.fork()):
            _run_child(check, most_s, writing)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.set_blocking(reading, False)  # Another thread's child may hold the other end too.
        with suppress(BlockingIOError):
            raise GrammarError(os.read(reading, 4096).decode(errors="ignore"))
    finally:
        os.close(reading)
        os.close(writing)
    if status:
        cause = (
            f"takes more than {most_s} s"
            if status in (-signal.SIGKILL, -signal.SIGALRM)
            else "crashes or runs out of memory"
        )
        raise GrammarError(f"The constraint is too complex: compiling it {cause}.")


def _run_child(check: Callable[[], None], most_s: int, errors_fd: int) -> NoReturn:
    status = 1
    try:
        signal_when_parent_dies(signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A panic would quote the grammar.
        mapped_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        limits = {
            resource.RLIMIT_CPU: most_s,
            resource.RLIMIT_AS: mapped_bytes + MAX_COMPILE_BYTES,
            resource.RLIMIT_CORE: 0,
        }
        for kind, most in limits.items():
            with suppress(ValueError):  # The operator's own limit is lower.
                resource.setrlimit(kind, (most, most))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PATIENCE_S)  # A lock that another thread held at the fork is never released.
        check()
        status = 0
    except GrammarError as error:
        os.write(errors_fd, str(error).encode(errors="replace")[:4096])
    finally:
        os._exit(status)
