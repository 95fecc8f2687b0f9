"""How long each sequence's draft may be."""

from collections.abc import Mapping

import msgspec


class Pacer(msgspec.Struct):
    """Part of the executor's state, so it has no clock."""

    def allot(self, rooms: Mapping[str, int], step_tokens: int) -> Mapping[str, int]:
        """`rooms` has the longest draft that each sequence can take, in a step of `step_tokens` before any draft."""
        return rooms

    def observe(self, sequence_id: str, drafted: int, accepted: int) -> None:
        """A draft has been verified."""

    def forget(self, sequence_id: str) -> None:
        """It has left."""
