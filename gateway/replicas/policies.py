"""The routing policies. Each is a plain object that picks one of the replicas that are fit to take a job."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Sequence

import msgspec
from xxhash import xxh3_64_intdigest

from greenroom.gateway.replicas.replica import Replica
from greenroom.messages.config import RoutingPolicy
from greenroom.messages.model import PAGE_TOKENS, Pool
from greenroom.messages.plan import Plan
from greenroom.messages.requests import Job

MOST_PAGES = 1 << 16  # That are remembered of each replica: a million tokens.
MOST_PAGES_IN_ALL = 1 << 22  # Of all the replicas together.
SPARE_LOAD = 8  # So many more sequences than the least loaded replica has are never too many.
_WRITTEN_WEIGHT = 1 / 16  # What each page that a replica has taken in counts for, beside one that it would have to.
_AGREED_PAGES = 128  # What it is worth, in pages found, to choose as the other gateways would.


class Policy(ABC):
    @abstractmethod
    def choose(self, job: Job, replicas: Sequence[Replica]) -> Replica:
        """The job then goes there."""

    def choose_borrower(self, job: Job, replicas: Sequence[Replica]) -> Replica:
        """For a job that has been prefilled. Until `borrowed`, others can't count on its pages being there."""
        return self.choose(job, replicas)

    def borrowed(self, job: Job, replica: Replica) -> None:  # noqa: B027
        """The pages have come."""

    def lacks(self, job: Job, replicas: Sequence[Replica]) -> int:
        """How many of the prompt's tokens would have to be computed, as far as it knows, if it chose now."""
        return len(job.prompt_ids)

    def forget(self, replica: Replica) -> None:  # noqa: B027
        """It has gone for good."""


class RoundRobin(Policy):
    def __init__(self) -> None:
        self._last = -1

    def choose(self, job: Job, replicas: Sequence[Replica]) -> Replica:
        chosen = min(replicas, key=lambda replica: (replica.number <= self._last, replica.number))
        self._last = chosen.number
        return chosen


class LeastLoaded(RoundRobin):
    def choose(self, job: Job, replicas: Sequence[Replica]) -> Replica:
        least = min(replica.load for replica in replicas)
        return super().choose(job, [replica for replica in replicas if replica.load == least])


class Shadow:
    """A guess at one replica's prefix cache: the pages of the prompts that it was sent last."""

    def __init__(self, plan: Plan, written: int) -> None:
        pages = max(plan.kv_pages, plan.tiering.frames[Pool.PAGES])
        self.room = MOST_PAGES if plan.tiering.disk_bytes else min(pages or MOST_PAGES, MOST_PAGES)
        self.pages: OrderedDict[int, bool] = OrderedDict()  # Whether the latest prompt with that page ended there.
        self.written = written  # Only its lead over the others' counts.

    def match(self, keys: list[int]) -> int:
        """How many of these pages it has."""
        return bisect_left(keys, True, key=lambda key: key not in self.pages)

    def charge(self, keys: list[int]) -> None:
        self.written += len(keys) - self.match(keys) + 1  # The answer takes a page too.

    def remember(self, keys: list[int], most_pages: int) -> None:
        for key in reversed(keys):  # So that a prompt is forgotten from its end, as it is evicted.
            self.pages[key] = key == keys[-1]
            self.pages.move_to_end(key)
        for _ in range(len(self.pages) - min(self.room, most_pages)):
            self.pages.popitem(last=False)


class CacheAware(LeastLoaded):
    """The replica that has most of the prompt, unless it is far busier than another.

    A prompt that carries on from no earlier one also shuns a cache that has taken in more than the others. Otherwise
    every chat would follow its system prompt into one cache, and leave the rest empty. Where there are other
    gateways it may be the next turn of one of theirs, so it leans to a replica that they all work out alike.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shadows: dict[Replica, Shadow] = {}

    def choose(self, job: Job, replicas: Sequence[Replica]) -> Replica:
        if not _reads_cache(job):
            return super().choose(job, replicas)
        chosen = self._best(keys := page_keys(job), replicas)
        self.shadows[chosen].charge(keys)
        self._remember(keys, chosen)
        return chosen

    def choose_borrower(self, job: Job, replicas: Sequence[Replica]) -> Replica:
        chosen = self._best(keys := page_keys(job), replicas)
        self.shadows[chosen].charge(keys)
        return chosen

    def borrowed(self, job: Job, replica: Replica) -> None:
        if replica in self.shadows:
            self._remember(page_keys(job), replica)

    def lacks(self, job: Job, replicas: Sequence[Replica]) -> int:
        keys = page_keys(job) if _reads_cache(job) else []
        chosen = self._best(keys, replicas)
        return len(job.prompt_ids) - self.shadows[chosen].match(keys) * PAGE_TOKENS

    def forget(self, replica: Replica) -> None:
        self.shadows.pop(replica, None)

    def _remember(self, keys: list[int], replica: Replica) -> None:
        self.shadows[replica].remember(keys, MOST_PAGES_IN_ALL // len(self.shadows))

    def _best(self, keys: list[int], replicas: Sequence[Replica]) -> Replica:
        self._bring_up_to_date(replicas)
        least = min(replica.load for replica in replicas)
        most_load = least + max(SPARE_LOAD, least // 2)
        matches = {one: self.shadows[one].match(keys) for one in replicas if one.load <= most_load}
        chosen = max(matches, key=lambda one: (matches[one], -one.load))
        if not (matches[chosen] and self.shadows[chosen].pages[keys[matches[chosen] - 1]]):
            costs = {one: _WRITTEN_WEIGHT * self.shadows[one].written - pages for one, pages in matches.items()}
            if chosen.gateways > 1 and keys:
                first_new = keys[min(matches[chosen], len(keys) - 1)]  # What tells this chat from the others.
                costs[max(costs, key=lambda one: xxh3_64_intdigest(b"%d" % one.number, first_new))] -= _AGREED_PAGES
            chosen = min(costs, key=lambda one: (costs[one], one.load))
        return chosen

    def _bring_up_to_date(self, replicas: Sequence[Replica]) -> None:
        """One that is new or away is kept level with the last, or it would draw chats from their caches."""
        last = min((self.shadows[replica].written for replica in replicas if replica in self.shadows), default=0)
        for shadow in self.shadows.values():
            shadow.written = max(shadow.written, last)
        self.shadows |= {replica: Shadow(replica.plan, last) for replica in replicas if replica not in self.shadows}


def _reads_cache(job: Job) -> bool:
    return job.reads_cache and job.prompt_logprobs is None


def page_keys(job: Job) -> list[int]:
    """For each full page of the prompt, a hash of all that its content depends on. Every gateway gets the same."""
    ids, keys = job.prompt_ids, []
    media: dict[int, int] = {}
    for span in job.spans:
        page = span.start // PAGE_TOKENS
        media[page] = _number(media.get(page), span.content)
    key = _number(job.cache_salt, job.adapter.digest if job.adapter else None)
    for page in range(min(len(ids) // PAGE_TOKENS, MOST_PAGES)):
        keys.append(key := hash((key, ids[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS], media.get(page, 0))))
    return keys


def _number(*names: str | int | None) -> int:
    """Python's own hash of anything but numbers differs from one process to the next."""
    return xxh3_64_intdigest(msgspec.msgpack.encode(names))


POLICIES: dict[RoutingPolicy, type[Policy]] = {
    "cache_aware": CacheAware,
    "least_loaded": LeastLoaded,
    "round_robin": RoundRobin,
}
