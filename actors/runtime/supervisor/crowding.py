"""How executors that share cores come to know of each other. See `Crowd` in kernels/cpu/native/pool.h."""

import os
from collections.abc import Collection

from greenroom.actors.runtime.machine import usable_cores
from greenroom.kernels.memfd import create_memfd
from greenroom.messages.config import Options

VARIABLE = "GREENROOM_CROWD"
_WORD_BYTES = 8  # The first word is the pools' own. The second says whether they are a crowd.


class Crowd:
    def __init__(self) -> None:
        self._fd = create_memfd("crowd", 2 * _WORD_BYTES)
        self._cores = usable_cores()
        self._crowded = False
        self.variables = {VARIABLE: f"/proc/{os.getpid()}/fd/{self._fd}"}  # For the children's environment.

    def count(self, casts: Collection[Options]) -> None:
        """Call this as casts come and go. Pools whose threads can all have a core are no crowd, nor is a lone one."""
        pools = [options.threads or self._cores for options in casts for _ in range(options.layout.cast_ranks)]
        if self._crowded != (crowded := len(pools) > 1 and sum(pools) > self._cores):
            self._crowded = crowded
            os.pwrite(self._fd, crowded.to_bytes(_WORD_BYTES, "little"), _WORD_BYTES)
