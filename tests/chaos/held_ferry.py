"""A KV manager whose transfers stop half way, or are damaged, for `greenroom swap`.

In the folder that $FERRY_GATES names, it waits while there is a file `hold-ROLE`, to which it adds its pid. While there
is a file `damage`, each page that it lends is torn after its checksum has been taken.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from greenroom.actors.kv_manager import KvManager
from greenroom.actors.kv_manager.ferry import Ferry

_checksums = Ferry._checksums


def _held_checksums(ferry, keys, pages):
    """A lender then has its frames on loan, and a borrower has the bytes and is yet to use them."""
    folder, role = Path(os.environ["FERRY_GATES"]), ferry._plan.tiering.role
    checksums, gate = _checksums(ferry, keys, pages), folder / f"hold-{role}"
    if pages:
        with suppress(FileNotFoundError), gate.open("r+") as file:
            print(os.getpid(), file=file)
        while gate.exists():
            time.sleep(0.01)
    if role == "prefill" and (folder / "damage").exists():
        for page in pages:
            page[:] = bytes(page.nbytes)
    return checksums


class Held(KvManager):
    def front(self, setup, submit):
        Ferry._checksums = _held_checksums
        return super().front(setup, submit)
