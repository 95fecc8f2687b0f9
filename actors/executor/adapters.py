"""The executor's adapter slots. An adapter is read and packed backstage, so no step waits for one."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import msgspec
import structlog

from greenroom.actors.runtime.adapters import open_adapter, read_modules
from greenroom.actors.runtime.backstage import Backstage
from greenroom.actors.runtime.journal import JournalError
from greenroom.actors.runtime.logs import describe
from greenroom.actors.runtime.store import Missing, Store, digest_of
from greenroom.kernels.device import DeviceError
from greenroom.messages.adapters import Place, Placed
from greenroom.messages.config import Options
from greenroom.models.adapters.files import CONFIG_FILE
from greenroom.models.errors import ModelError
from greenroom.models.hub import find_adapter

log = structlog.get_logger()


class Rack(Protocol):
    """The slots on the device."""

    def read(self, folder: Path) -> Any: ...

    def place(self, slot: int, packed: Any) -> None: ...


Fetch = Callable[[Rack, str], object]  # Finds an adapter by its digest, and reads it.


class SlotsState(msgspec.Struct):
    digests: dict[int, str] = {}  # By slot.
    loads: dict[int, Place] = {}  # By ticket.


class Slots:
    def __init__(
        self, state: SlotsState, rack: Rack, fetch: Fetch, backstage: Backstage, new_ticket: Callable[[], int]
    ) -> None:
        self._state = state
        self._rack = rack
        self._fetch = partial(fetch, rack)
        self._backstage = backstage
        self._new_ticket = new_ticket

    def start(self, place: Place) -> Placed | None:
        """Returns the answer if the slot has that adapter already. Otherwise a Prepared follows."""
        if self._state.digests.get(place.slot) == place.digest:
            return Placed(place.slot)
        self._state.loads[ticket := self._new_ticket()] = place
        self._backstage.start(place.id, ticket, partial(self._fetch, place.digest))
        return None

    def is_loading(self, ticket: int) -> bool:
        return ticket in self._state.loads

    def finish(self, ticket: int) -> Placed:
        place = self._state.loads.pop(ticket)
        self._state.digests.pop(place.slot, None)
        try:
            self._rack.place(place.slot, self._backstage.finish(ticket, partial(self._fetch, place.digest)))
        except (DeviceError, JournalError):
            raise
        except Exception as error:
            log.error("an adapter could not be loaded", digest=place.digest, error=describe(error))
            reason = error if isinstance(error, ModelError | Missing) else type(error).__name__
            return Placed(place.slot, f"The adapter could not be loaded: {reason}.")
        self._state.digests[place.slot] = place.digest
        return Placed(place.slot)

    def abandon_loads(self) -> None:
        while self._state.loads:
            self._backstage.drop(self._state.loads.popitem()[0])

    def refill(self) -> None:
        for slot, digest in self._state.digests.items():
            self._rack.place(slot, self._fetch(digest))


def from_store(store: Store, rack: Rack, digest: str) -> object:
    with store.hold(digest) as folder:
        return rack.read(folder)


def from_originals(options: Options, rack: Rack, digest: str) -> object:
    """For a replay. The store went with its server, so this looks wherever the adapter may have come from."""
    paths = [module.path for module in read_modules(options.lora_modules)]
    paths += (
        [str(config.parent) for config in Path(options.lora_folder).rglob(CONFIG_FILE)] if options.lora_folder else []
    )
    for path in paths:
        try:
            with open_adapter(folder := find_adapter(path)) as files:
                found = digest_of(files)
        except ModelError:
            continue
        if found == digest:
            return rack.read(folder)
    raise JournalError(
        f"the recording uses the adapter {digest}, and a journal holds no weights: put its files back, unchanged, "
        "where --lora-modules or --lora-folder had them"
    )
