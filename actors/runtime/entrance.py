"""Where an understudy's process begins, before it has imported anything slow.

python -m greenroom.actors.runtime.entrance ACTOR IMPLEMENTATION LINK_FD SUPERVISOR_PID RUN_FOLDER [SEARCH_PATH...]
"""

import gc
import sys
from pathlib import Path

from greenroom.actors.runtime.imports import import_structlog_alone, keep_torch_out
from greenroom.messages.cast import Actor


def enter(actor: str, implementation: str, link_fd: str, supervisor_pid: str, folder: str, *search_path: str) -> None:
    gc.disable()  # Until the imports are done. They leave little garbage, and looking for it adds a quarter to torch's.
    import_structlog_alone()
    keep_torch_out(Actor(actor))
    from greenroom.actors.runtime.link import Link
    from greenroom.actors.runtime.understudy import Understudy

    sys.path += search_path
    Understudy(Actor(actor), Link.inherit(int(link_fd)), int(supervisor_pid), Path(folder)).run(implementation)


if __name__ == "__main__":
    enter(*sys.argv[1:])
