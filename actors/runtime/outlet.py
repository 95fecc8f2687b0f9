"""Where the server's words go. A full disk, a closed pipe or a reader that has stalled must cost no stream."""

import os
import select
from contextlib import suppress

_PATIENCE_S = 0.25  # Far below --hang-timeout.


class Outlet:
    """The descriptor is shared with other programs, so it can't be made non-blocking."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._stalled = False

    def write(self, text: str) -> None:
        """Waits for a slow reader. Once one has stalled, text is dropped until it has read some."""
        with suppress(OSError):
            # Not poll, which fails in a process that may open no more files.
            self._stalled = not select.select([], [self._fd], [], 0 if self._stalled else _PATIENCE_S)[1]
            if not self._stalled:
                os.write(self._fd, text.encode(errors="backslashreplace"))
