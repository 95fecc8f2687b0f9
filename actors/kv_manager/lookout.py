"""Tells the scheduler how much of each waiting prompt is cached, whenever that changes.

It keeps only a few probes of a prompt, and looks again only when one of them enters or leaves the tree.
"""

from collections.abc import Iterator

import msgspec

from greenroom.actors.kv_manager.tree import PrefixTree
from greenroom.messages.pages import WARMTH_STEPS, Warmth


class Watched(msgspec.Struct, array_like=True):
    probes: dict[bytes, int]  # Keys, and the warmth that each stands for.
    warmth: int = 0


class Lookout(msgspec.Struct):
    watched: dict[str, Watched] = {}
    watchers: dict[bytes, dict[str, None]] = {}  # For each probe. Dictionaries, since their order replays.

    def watch(self, request_id: str, keys: list[bytes], depth: int, tree: PrefixTree) -> Iterator[Warmth]:
        """For a prompt with these keys, of which so many are cached now."""
        self.unwatch(request_id)
        depths = [-(-len(keys) * step // WARMTH_STEPS) for step in range(1, WARMTH_STEPS)]
        probes = {keys[at - 1]: _warmth(at, len(keys)) for at in (*depths, depth) if at}
        self.watched[request_id] = Watched(probes)
        for key in probes:
            self.watchers.setdefault(key, {})[request_id] = None
        return self._look(request_id, tree)

    def unwatch(self, request_id: str) -> None:
        for key in self.watched.pop(request_id, Watched({})).probes:
            del self.watchers[key][request_id]
            if not self.watchers[key]:
                del self.watchers[key]

    def news(self, tree: PrefixTree) -> Iterator[Warmth]:
        for request_id in {request_id: None for key in tree.changes for request_id in self.watchers.get(key, ())}:
            yield from self._look(request_id, tree)

    def _look(self, request_id: str, tree: PrefixTree) -> Iterator[Warmth]:
        watched = self.watched[request_id]
        warmth = max((warmth for key, warmth in watched.probes.items() if key in tree.nodes), default=0)
        if warmth != watched.warmth:
            watched.warmth = warmth
            yield Warmth(request_id, warmth)


def _warmth(cached_pages: int, pages: int) -> int:
    """Nearly all is as good as all, so that the same prompt again doesn't pass a conversation's next turn."""
    return min(WARMTH_STEPS * cached_pages // pages, WARMTH_STEPS - 1)
