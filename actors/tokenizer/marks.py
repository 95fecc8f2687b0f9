"""From the places in a chat up to which a client wants it kept in the cache, to counts of tokens.

Only the template knows where a text ends up. So the chat is rendered once more, with a flag planted at each place.
That copy is only measured: the model never sees it.
"""

import re
from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from greenroom.messages.model import PAGE_TOKENS, Pool, pages_for
from greenroom.messages.pages import Mark
from greenroom.messages.plan import Plan
from greenroom.messages.prompts import Breakpoint, Chat
from greenroom.models.tokenizer import ChatError

_MOST_FOR_A_TTL = 4  # The last ones. They cover the others.
_FLAG = "qz7keep{}x4v"  # No template escapes or trims it.
_FLAGS = re.compile(_FLAG.format(r"(\d{1,6})").encode())


def flagged_offsets(chat: Chat, render: Callable[[Chat], str], text_bytes: int) -> Iterator[tuple[int, int]]:
    """For each breakpoint that the template shows: how many bytes of the prompt lie before it, and its TTL."""
    by_ttl: dict[int, list[tuple[int, Breakpoint]]] = {}
    for number, turn in enumerate(chat.turns):
        for point in turn.breakpoints:
            by_ttl.setdefault(point.ttl_s, []).append((number, point))
    turns = list(chat.turns)
    ttls_s: list[int] = []
    for number, point in (place for places in by_ttl.values() for place in places[-_MOST_FOR_A_TTL:]):
        if planted := _plant(replace(chat, turns=tuple(turns)), number, point, _FLAG.format(len(ttls_s))):
            turns[planted[0]] = replace(turns[planted[0]], texts=planted[1])
            ttls_s.append(point.ttl_s)
        else:
            yield text_bytes, point.ttl_s
    try:
        flagged = render(replace(chat, turns=tuple(turns))).encode() if ttls_s else b""
    except ChatError:  # A template that reads what a text says. It has accepted the real one.
        return
    flag_bytes, unfound = 0, dict(enumerate(ttls_s))
    for found in _FLAGS.finditer(flagged):
        if ttl_s := unfound.pop(int(found[1]), 0):
            yield found.start() - flag_bytes, ttl_s
            flag_bytes += len(found[0])


def _plant(chat: Chat, number: int, point: Breakpoint, flag: str) -> tuple[int, tuple[str, ...]] | None:
    """A turn's number and its flagged texts. A place that ends no text moves on to the next, or to the prompt's end."""
    turn = chat.turns[number]
    texts = list(turn.texts)
    # Clients count tools as coming before the system prompt, and many templates write them after it.
    before_tools = chat.toolset.tools and (number, turn.role, point.texts) == (0, "system", len(texts))
    if point.past_media and point.texts < len(texts):
        texts[point.texts] = flag + texts[point.texts]
        return number, tuple(texts)
    if 0 < point.texts <= len(texts) and not (before_tools or point.past_media):
        words = texts[point.texts - 1].rstrip()
        texts[point.texts - 1] = words + flag + texts[point.texts - 1][len(words) :]
        return number, tuple(texts)
    for later in range(number + bool(point.texts), len(chat.turns)):
        if following := chat.turns[later].texts:
            return later, (flag + following[0], *following[1:])
    return None


def longest_mark(plan: Plan) -> int:
    """The most tokens of one prompt that the retention quota can hold."""
    paged = [group for group in plan.model.cache_groups if group.pool is Pool.PAGES]
    whole = sum(not group.window for group in paged)
    windows = sum(pages_for(group.window) + 2 for group in paged if group.window)
    room = int(plan.kv_pages * plan.retention_share) - windows
    if room < 0 or not plan.retention_share:
        return 0
    return room // whole * PAGE_TOKENS if whole else plan.context_tokens


def marks_within(wishes: Iterable[tuple[int, int]], most_tokens: int) -> tuple[Mark, ...]:
    """From counts of tokens and TTLs. Shortest first, and none that holds no page."""
    clipped = sorted({(min(tokens, most_tokens), ttl_s) for tokens, ttl_s in wishes})
    return tuple(Mark(tokens, ttl_s) for tokens, ttl_s in clipped if tokens >= PAGE_TOKENS)
