"""How the kernels of casts that share cores come to know of each other. See `Crowd` in kernels/cpu/native/pool.h."""

import os
from collections.abc import Sequence

from greenroom.actors.runtime.machine import usable_cores
from greenroom.kernels.memfd import create_memfd
from greenroom.messages.config import Options

VARIABLE = "GREENROOM_CROWD"


def crowding_variables(models: Sequence[Options]) -> dict[str, str]:
    """For the children's environment. Casts whose threads can all have a core need none."""
    cores = usable_cores()
    if len(models) == 1 or sum(options.threads or cores for options in models) <= cores:
        return {}
    os.pwrite(fd := create_memfd("crowd", 16), b"\1", 8)  # The second word says that they are a crowd.
    return {VARIABLE: f"/proc/{os.getpid()}/fd/{fd}"}
