"""The scheduler's own count of its pages, which lets it plan a step without asking anyone."""

import msgspec

from greenroom.actors.scheduler.track import Track
from greenroom.messages.steps import Pages


class PageAccount(msgspec.Struct):
    capacity: int
    free: list[int] = []  # Leased, and in no table.
    users: dict[int, int] = {}  # How many tables name each page.
    asked: bool = False  # A Want is outstanding.

    @property
    def unused(self) -> int:
        """Pages in no table: those in `free`, and those that the KV manager could grant."""
        return self.capacity - len(self.users)

    def append(self, track: Track, pages: Pages) -> None:
        for table, added in zip(track.tables, pages, strict=True):
            table.extend(added)
            for page in added:
                self.users[page] = self.users.get(page, 0) + 1
        track.count_pages_due()

    def grow(self, track: Track, count: int, reserve: int) -> Pages:
        """Add up to `count` leased pages to each of a sequence's tables. While more can be leased, leave a reserve."""
        count = min(count, len(self.free) // len(track.tables) - (reserve if self.unused > len(self.free) else 0))
        if count <= 0:
            return ()
        pages = tuple([tuple([self.free.pop() for _ in range(count)]) for _ in track.tables])
        self.append(track, pages)
        return pages

    def empty(self, track: Track) -> None:
        """Take back a sequence's pages. Its full ones are the KV manager's to keep or to grant again.

        Steps in flight may still name these pages. That is safe, because the executor runs steps in order: whoever
        gets a page next writes it later.
        """
        for table in track.tables:
            self.free.extend(table[track.full_pages :])
            for page in table:
                self.users[page] -= 1
                if not self.users[page]:
                    del self.users[page]
            table.clear()
