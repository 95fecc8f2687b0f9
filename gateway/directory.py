"""Every name that a request can give: the listed models, loaded or not, and their adapters."""

from collections.abc import Sequence
from functools import partial
from http import HTTPStatus

from greenroom.actors.runtime.adapters import table_of
from greenroom.actors.runtime.store import Store, Table
from greenroom.gateway.catalog import not_found
from greenroom.gateway.errors import ApiError
from greenroom.messages.control import Bill, Listing
from greenroom.messages.model import Task

_USES: dict[Task, str] = {
    "generate": "generates text: use /v1/chat/completions, /v1/completions, /v1/responses or /v1/messages",
    "embed": "makes embeddings: use /v1/embeddings, /v1/rerank or /score",
    "classify": "classifies or scores text: use /classify, /v1/rerank or /score",
    "transcribe": "transcribes speech: use /v1/audio/transcriptions or /v1/audio/translations",
}


class Directory:
    def __init__(self, bill: Bill, store: Store) -> None:
        self.listings: dict[str, Listing] = {}
        self._store = store
        self.update(bill)

    def update(self, bill: Bill) -> None:
        self.listings = {listing.name: listing for listing in bill.listings}

    def adapters(self, model: str) -> Table:
        return self._store.table(table_of(model))

    def find(self, name: str, tasks: Sequence[Task] = ()) -> Listing:
        """The model with this name or this adapter, unless it is known to do none of the tasks.

        With no name it is the first of those that may do best. So the same model answers, whichever are loaded.
        """
        named = [self._owner(name)] if name else self._ranked(tasks)
        if able := [one for one in named if not tasks or one.task is None or one.task in tasks]:
            return able[0]
        first = named[0]
        assert first.task
        reason = f"The model `{name or first.name}` can't serve this route. It {_USES[first.task]}."
        others = [one.name for one in self._ranked(tasks) if one.task in tasks]
        reason += f" For this route, ask for `{others[0]}`." if others else ""
        raise ApiError(reason, "model", code="unsupported_model")

    def taking_adapters(self) -> list[str]:
        """The models that clients may load adapters for."""
        if names := [listing.name for listing in self.listings.values() if listing.takes_adapters]:
            return names
        reason = "Adapters can't be loaded or unloaded here: the server was started without --lora-folder."
        raise ApiError(reason, status=HTTPStatus.NOT_FOUND)

    def _ranked(self, tasks: Sequence[Task]) -> list[Listing]:
        return sorted(self.listings.values(), key=partial(_rank, tasks))

    def _owner(self, name: str) -> Listing:
        if name in self.listings:
            return self.listings[name]
        adapters: list[str] = []
        for listing in self.listings.values():
            if name in (table := self.adapters(listing.name)):
                return listing
            adapters += table
        raise not_found(name, list(self.listings), adapters)


def _rank(tasks: Sequence[Task], listing: Listing) -> int:
    """Only pairs can be scored by a model of either of two tasks: best by a reranker, and else by an embedder."""
    if listing.task is None:
        return 3 if listing.status == "failed" else 0
    if len(tasks) < 2 or listing.reranks:
        return 0
    return 1 if listing.task == "embed" else 2
