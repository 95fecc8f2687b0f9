"""What a WebSocket remembers of its responses with `store: false`, so that a later turn can follow them."""

from collections.abc import Sequence

import msgspec

from greenroom.gateway.responses.items import Item
from greenroom.gateway.responses.store import MAX_CONVERSATION_BYTES

MAX_UNSTORED_RESPONSES = 64
MAX_UNSTORED_BYTES = 2 * MAX_CONVERSATION_BYTES


class Unstored:
    """Each response's whole conversation. One that has been followed goes first, so a busy lane spares the others."""

    def __init__(self) -> None:
        self._conversations: dict[str, bytes] = {}
        self._followed: set[str] = set()

    def get(self, response_id: str) -> list[Item] | None:
        data = self._conversations.get(response_id)
        return None if data is None else msgspec.json.decode(data, type=list[Item])

    def put(self, response_id: str, previous_id: str | None, items: Sequence[Item]) -> None:
        kept = self._conversations
        kept[response_id] = msgspec.json.encode(items)
        if previous_id in kept:
            self._followed.add(previous_id)
        while len(kept) > MAX_UNSTORED_RESPONSES or sum(map(len, kept.values())) > MAX_UNSTORED_BYTES:
            spare = min(kept, key=lambda candidate: candidate not in self._followed)
            self._followed.discard(spare)
            del kept[spare]
