"""Starting `greenroom serve` as a child process, for `greenroom chaos` and the benchmarks."""

import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from greenroom.actors.runtime.prctl import signal_when_parent_dies
from greenroom.gateway.cli.errors import CommandError

# For the benchmarks of everything else: a model answers their random prompts with loops, which a lookup would draft.
NO_SPECULATION = '--speculative-config={"method": "none"}'

_STOP_TIMEOUT_S = 10.0


class Launched(NamedTuple):
    pid: int
    url: str
    port: int


@contextmanager
def launch(*arguments: str) -> Iterator[Launched]:
    """Serve on a free port until the block ends. Its errors go to our stderr."""
    command = [sys.executable, "-P", "-m", "greenroom", "serve", "--port", "0", "--log-level", "error", *arguments]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, preexec_fn=lambda: signal_when_parent_dies(signal.SIGINT)
    ) as process:
        try:
            assert process.stdout
            ready = next(
                filter(None, (re.match(r"Ready .* (http://.*:(\d+))\.", line) for line in process.stdout)), None
            )
            if not ready:
                raise CommandError("the server did not start")
            yield Launched(process.pid, ready[1], int(ready[2]))
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(_STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                process.kill()
