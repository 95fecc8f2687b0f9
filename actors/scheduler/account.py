"""The scheduler's own count of one pool, which lets it plan a step without asking anyone."""

from collections.abc import Iterable

import msgspec

from greenroom.messages.model import NO_PAGE


class Account(msgspec.Struct):
    capacity: int
    free: list[int] = []  # Leased, and in no table.
    users: dict[int, int] = {}  # How many tables name each page.
    asked: bool = False  # A Want is outstanding.

    @property
    def unused(self) -> int:
        """Pages in no table: those in `free`, and those that the KV manager could grant."""
        return self.capacity - len(self.users)

    @property
    def can_lease(self) -> bool:
        return self.unused > len(self.free)

    def use(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NO_PAGE:
                self.users[page] = self.users.get(page, 0) + 1

    def drop(self, pages: Iterable[int]) -> None:
        for page in pages:
            if page != NO_PAGE and (users := self.users.pop(page) - 1):
                self.users[page] = users
