"""Fills and empties the sequences' tables from the scheduler's accounts, by the policy of each cache group."""

from collections import Counter
from collections.abc import Callable, Iterator

from greenroom.actors.scheduler.account import Account
from greenroom.actors.scheduler.policies import POLICIES
from greenroom.actors.scheduler.track import Track
from greenroom.messages.model import NO_PAGE, SLOTS_PER_SEAT, CacheGroup, Pool, pages_for
from greenroom.messages.pages import Want
from greenroom.messages.steps import Pages


class Allocator:
    """Steps in flight may still name a page that a table gives up. That is safe, because each stage runs steps in
    order, on its own slice of the page: whoever gets the page next writes that later.
    """

    def __init__(self, groups: tuple[CacheGroup, ...], accounts: list[Account], ahead_tokens: int) -> None:
        self._accounts = accounts
        self._groups = [(POLICIES[group.kind](group, ahead_tokens), accounts[group.pool]) for group in groups]
        # Groups of one kind and window need the same, so one policy answers for them all.
        kinds = {(policy.group.kind, policy.group.window): policy for policy, _ in self._groups}
        alike = Counter((group.kind, group.window) for group in groups)
        self._kinds = [(policy, alike[kind]) for kind, policy in kinds.items()]
        # The groups of one pool draw on it in step. Those with a later start take the place of the cross groups.
        pools = {policy.group.pool: policy for policy, _ in self._groups}
        sharing = Counter(group.pool for group in groups if not group.start)
        self._pools = [(policy, accounts[pool], sharing[pool]) for pool, policy in pools.items()]

    def lacks(self, entries: int) -> bool:
        """Whether no sequence could add so many to its tables, however much were leased."""
        return any(account.unused < groups * entries for _, account, groups in self._pools)

    def can_hold(self, tracks: list[Track], final_tokens: Callable[[Track], int]) -> bool:
        lengths = list(map(final_tokens, tracks))
        to_come = sum(groups * sum(map(policy.pages_to_come, tracks, lengths)) for policy, groups in self._kinds)
        return to_come <= self._accounts[Pool.PAGES].unused

    def wants(self, tracks: list[Track]) -> Iterator[Want]:
        """Enough to have at hand for the next steps, and no more, since a lease may evict what is cached."""
        for policy, account, groups in self._pools:
            if (
                not account.asked
                and account.can_lease
                and (short := groups * policy.due(tracks) - len(account.free)) > 0
            ):
                account.asked = True
                yield Want(short + policy.spare, policy.group.pool)

    def spare_entries(self, tracks: list[Track], ahead_entries: int) -> int:
        """How many entries at hand no next step needs. None, unless every sequence could be so far ahead, and more."""
        policy, account, groups = self._pools[0]
        if account.unused < groups * sum([track.pages_due + ahead_entries for track in tracks]):
            return 0
        needy = [track for track in tracks if track.gap != 1 or track.is_at_page_end]
        return len(account.free) // groups - policy.due(needy)

    def leased(self, tracks: list[Track]) -> Pages:
        """For each pool, all that the KV manager has granted and has not had back in a Commit."""
        leased = [list(account.free) for account in self._accounts]
        for track in tracks:
            for (policy, _), table in zip(self._groups, track.tables, strict=True):
                leased[policy.group.pool] += [page for page in table[track.full_pages :] if page != NO_PAGE]
        return tuple(map(tuple, leased))

    def is_too_far_ahead(self, track: Track, running: list[Track]) -> bool:
        """Whether one more run would take a slot that is kept for another sequence. With one stage it never would."""
        policy, account = self._groups[-1]
        if policy.group.pool is not Pool.SLOTS or self._slots_of(track) < SLOTS_PER_SEAT:
            return False
        return sum([max(SLOTS_PER_SEAT, self._slots_of(other)) for other in running]) >= account.capacity

    def cut(self, track: Track, count: int) -> int:
        for policy, _ in self._kinds:
            count = policy.cut(track, count)
        return count

    def append(self, track: Track, pages: Pages) -> None:
        for (_, account), table, added in zip(self._groups, track.tables, pages, strict=True):
            table.extend(added)
            account.use(added)
        track.count_pages_due()

    def afford(self, entries: int, reserve: int = 0) -> int:
        """How many of these entries each table can get now. While more can be leased, a reserve is left."""
        for policy, account, groups in self._pools:
            entries = policy.afford(entries, len(account.free) // groups - (reserve if account.can_lease else 0))
        return max(0, entries)

    def grow(self, track: Track, entries: int) -> Pages:
        """Add up to so many entries to each of a sequence's tables."""
        if not (entries := self.afford(entries)):
            return ()
        added = range(track.pages, track.pages + entries)
        pages = tuple([policy.take(added, account.free) for policy, account in self._groups])
        self.append(track, pages)
        return pages

    def move_on(self, track: Track, full_before: int) -> None:
        """It has committed pages. Those that this leaves behind are the KV manager's to keep or to grant again."""
        for (policy, account), table in zip(self._groups, track.tables, strict=True):
            if stop := policy.group.first_kept(track.full_pages):
                first = policy.group.first_kept(full_before)
                account.drop(table[first:stop])
                table[first:stop] = [NO_PAGE] * (stop - first)

    def rewind(self, track: Track) -> None:
        """Go back to what a sequence can count on when the steps in flight are lost."""
        track.computed = min(policy.intact(track.computed) for policy, _ in self._kinds)
        self._shorten(track, pages_for(track.computed))

    def empty(self, track: Track) -> None:
        """Take back all of a sequence's pages. Its full ones are the KV manager's."""
        self._shorten(track, track.full_pages)
        for (_, account), table in zip(self._groups, track.tables, strict=True):
            account.drop(table)
            table.clear()

    def _slots_of(self, track: Track) -> int:
        policy, _ = self._groups[-1]
        held = track.tables[-1][policy.group.first_kept(track.full_pages) :]
        return len(held) - held.count(NO_PAGE)

    def _shorten(self, track: Track, entries: int) -> None:
        for (_, account), table in zip(self._groups, track.tables, strict=True):
            account.drop(table[entries:])
            account.free += [page for page in table[entries:] if page != NO_PAGE]
            del table[entries:]
