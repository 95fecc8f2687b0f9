"""What each kind of cache group asks of the scheduler, whose loop knows none of them.

Every table has an entry for each page of tokens. The recurrent group's entry is a slot, with the state after the last
token computed in that page. So once the page is full, the slot is a checkpoint that nothing writes again.
"""

from greenroom.actors.scheduler.track import Track
from greenroom.messages.model import NO_PAGE, PAGE_TOKENS, CacheGroup, CacheKind, pages_for

_NOTICE_TOKENS = 4  # A stream's next slot is leased so long before it is needed, since a lease evicts a checkpoint.


class Full:
    """Keeps every page that it gets."""

    spare = 4  # Asked for beyond the need, so that leases come in batches.

    def __init__(self, group: CacheGroup, ahead_tokens: int) -> None:
        """`ahead_tokens` is the most that the steps in flight can hold."""
        self.group = group
        self.ahead_tokens = ahead_tokens

    def pages_to_come(self, track: Track, final_tokens: int) -> int:
        """How many more pages than now a sequence will hold at once, on its way to this length."""
        return max(0, self.group.most_pages(final_tokens) - len(self.group.paged(track.pages)))

    def due(self, tracks: list[Track]) -> int:
        """How many pages or slots these sequences will take in the next steps."""
        return min(sum([track.pages_due for track in tracks]), len(tracks) + pages_for(self.ahead_tokens))

    def cut(self, track: Track, count: int) -> int:
        """How many of a sequence's next tokens may be one run."""
        return count

    def afford(self, entries: int, free: int) -> int:
        """How many of these entries can be added to a table."""
        return min(entries, free)

    def take(self, entries: range, free: list[int]) -> tuple[int, ...]:
        paged = self.group.paged(entries.stop)
        return tuple([free.pop() if index in paged else NO_PAGE for index in entries])

    def intact(self, computed: int) -> int:
        """How many of a sequence's computed tokens still count, if nobody knows how far the steps in flight got."""
        return computed


class Windowed(Full):
    """Gives back the pages that no later query will read."""

    def pages_to_come(self, track: Track, final_tokens: int) -> int:
        ahead_tokens = min(self.ahead_tokens, len(track.tokens) - track.computed)
        held = track.pages - self.group.first_kept(track.full_pages)
        return max(0, self.group.most_pages(final_tokens, ahead_tokens) - held)


class Recurrent(Full):
    """A run stays within one page, in place, or goes from one checkpoint to another.

    So a sequence always has a checkpoint at the start of the page that it is in.
    """

    spare = 0

    def pages_to_come(self, track: Track, final_tokens: int) -> int:
        return 0  # There are slots for every seat.

    def due(self, tracks: list[Track]) -> int:
        near = [track for track in tracks if track.planned + track.gap + _NOTICE_TOKENS > track.pages * PAGE_TOKENS]
        return sum([min(track.pages_due, 2) for track in near])

    def cut(self, track: Track, count: int) -> int:
        page, offset = divmod(track.planned, PAGE_TOKENS)
        # A run that samples may lose its last token to a pause, so it can't be one that ends at a checkpoint.
        stops = [stop for stop in (*track.stops, (len(track.tokens) - 1) // PAGE_TOKENS) if stop > page]
        if offset or count < PAGE_TOKENS or not stops:
            return min(count, PAGE_TOKENS - offset)
        return min(count // PAGE_TOKENS, min(stops) - page) * PAGE_TOKENS

    def afford(self, entries: int, free: int) -> int:
        return entries if free > 0 else 0

    def take(self, entries: range, free: list[int]) -> tuple[int, ...]:
        return (*[NO_PAGE] * (len(entries) - 1), free.pop())

    def intact(self, computed: int) -> int:
        return computed - computed % PAGE_TOKENS


POLICIES: dict[CacheKind, type[Full]] = {
    "full": Full,
    "latent": Full,
    "cross": Full,
    "sliding": Windowed,
    "chunked": Windowed,
    "recurrent": Recurrent,
}
