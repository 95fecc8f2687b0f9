"""Where the server's words go. A full disk, a closed pipe or a reader that has stalled must cost no stream."""

import os
import select
from contextlib import suppress

_PATIENCE_MS = 250  # Far below --hang-timeout.


class Outlet:
    """The descriptor is shared with other programs, so it can't be made non-blocking."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._stalled = False

    def write(self, text: str) -> None:
        """Waits for a slow reader. Once one has stalled, text is dropped until it has read some."""
        (watch := select.poll()).register(self._fd, select.POLLOUT)
        self._stalled = not watch.poll(0 if self._stalled else _PATIENCE_MS)
        if not self._stalled:
            with suppress(OSError):
                os.write(self._fd, text.encode(errors="backslashreplace"))
