"""A sequence as the KV manager hears of it. The scheduler's loop needn't know what shapes a page or names it."""

from hashlib import blake2b

from greenroom.actors.scheduler.track import Track
from greenroom.messages.media import spans_within
from greenroom.messages.model import PAGE_TOKENS
from greenroom.messages.pages import MEDIA_BIT, Commit, Holding, Interest, Match, Watch


def match_of(track: Track) -> Match:
    return Match(track.id, track.admission, _matchable(track), _salt(track), _interest(track))


def watch_of(track: Track) -> Watch:
    return Watch(track.id, _matchable(track), _salt(track))


def commit_of(track: Track, first_page: int) -> Commit:
    """Its full pages from this one on."""
    keys = _keys(track, first_page * PAGE_TOKENS, track.full_pages * PAGE_TOKENS)
    return Commit(track.id, keys, track.page_range(first_page, track.full_pages))


def holding_of(track: Track) -> Holding:
    keys, pages = _keys(track, 0, len(track.tokens)), track.page_range(0, track.full_pages)
    return Holding(track.id, keys, _salt(track), pages, _interest(track))


def _salt(track: Track) -> str:
    """One that reads no cache may write pages that depend on later tokens, so they lie where nobody looks."""
    job = track.sequence.job
    return f"{track.regime}:{track.digest}:{job.cache_salt}" if job.reads_cache else "unread"


def _interest(track: Track) -> Interest:
    sequence, job = track.sequence, track.sequence.job
    adapter, private = job.adapter.name if job.adapter else "", bool(job.cache_salt) or not job.reads_cache
    return Interest(sequence.tenant, job.priority, sequence.arrived_ns, job.marks, adapter, private, sequence.lender)


def _matchable(track: Track) -> tuple[int, ...]:
    """The tokens that may come from the cache, which holds no logprobs."""
    reads_cache = track.sequence.job.reads_cache and track.terms.prompt_logprobs is None
    return _keys(track, 0, len(track.tokens)) if reads_cache else ()


def _keys(track: Track, start: int, stop: int) -> tuple[int, ...]:
    """Its tokens as the prefix cache knows them: those that stand for a medium are its content's hash."""
    keys = track.tokens[start:stop]
    for span in spans_within(track.spans, start, stop):
        if span.digest:
            key = int.from_bytes(blake2b(span.content.encode(), digest_size=8).digest()) | MEDIA_BIT
            first, last = max(span.start, start) - start, min(span.end, stop) - start
            keys[first:last] = [key] * (last - first)
    return tuple(keys)
