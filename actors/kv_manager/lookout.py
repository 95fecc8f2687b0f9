"""Tells the scheduler how much of each waiting prompt is cached, whenever that changes.

It keeps only a few probes of a prompt, and looks again only when one of them enters or leaves the tree.
"""

from collections.abc import Iterator

import msgspec

from greenroom.actors.kv_manager.cache import PrefixCache
from greenroom.actors.kv_manager.tree import matchable_digests, node_key
from greenroom.messages.pages import WARMTH_STEPS, Warmth, Watch


class Watched(msgspec.Struct, array_like=True):
    probes: dict[bytes, int]  # Keys, and the warmth that each stands for.
    warmth: int = 0


class LookoutState(msgspec.Struct):
    watched: dict[str, Watched] = {}
    watchers: dict[bytes, dict[str, None]] = {}  # For each probe. Dictionaries, since their order replays.


class Lookout:
    def __init__(self, state: LookoutState, cache: PrefixCache) -> None:
        self._watched, self._watchers = state.watched, state.watchers
        self._cache = cache
        # A group that keeps its whole path shows best how much of a prompt is cached.
        self._telltale = min(range(len(cache.groups)), key=lambda number: cache.groups[number].first_kept(1 << 30))

    def watch(self, watch: Watch) -> Iterator[Warmth]:
        self.unwatch(watch.id)
        digests = matchable_digests(watch.salt, watch.tokens)
        depths = [-(-len(digests) * step // WARMTH_STEPS) for step in range(1, WARMTH_STEPS)]
        depths.append(self._cache.resumable_depth(digests))
        probes = {node_key(digests[at - 1], self._telltale): _warmth(at, len(digests)) for at in depths if at}
        self._watched[watch.id] = Watched(probes)
        for key in probes:
            self._watchers.setdefault(key, {})[watch.id] = None
        return self._look(watch.id)

    def unwatch(self, request_id: str) -> None:
        for key in self._watched.pop(request_id, Watched({})).probes:
            del self._watchers[key][request_id]
            if not self._watchers[key]:
                del self._watchers[key]

    def unwatch_all(self) -> None:
        self._watched.clear()
        self._watchers.clear()

    def news(self, changes: list[bytes]) -> Iterator[Warmth]:
        for request_id in {request_id: None for key in changes for request_id in self._watchers.get(key, ())}:
            yield from self._look(request_id)

    def _look(self, request_id: str) -> Iterator[Warmth]:
        watched = self._watched[request_id]
        warmth = max((warmth for key, warmth in watched.probes.items() if self._cache.has(key)), default=0)
        if warmth != watched.warmth:
            watched.warmth = warmth
            yield Warmth(request_id, warmth)


def _warmth(cached_pages: int, pages: int) -> int:
    """Nearly all is as good as all, so that the same prompt again doesn't pass a conversation's next turn."""
    return min(WARMTH_STEPS * cached_pages // pages, WARMTH_STEPS - 1)
