"""A message's parts as a turn has them: its texts, and its media and cache breakpoints by their places among those."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from greenroom.messages.media import Medium
from greenroom.messages.prompts import Breakpoint, Turn


class Said(NamedTuple):
    """One part of a message."""

    content: str | Medium
    ttl_s: int = 0  # Keep the prompt in the cache up to here, for so long.


def turn_of(role: str, parts: Iterable[Said]) -> Turn:
    """Empty texts are left out."""
    texts: list[str] = []
    media: list[Medium] = []
    points: list[Breakpoint] = []
    for content, ttl_s in parts:
        if isinstance(content, Medium):
            media.append(replace(content, texts=len(texts)))
        elif content:
            texts.append(content)
        if ttl_s:
            points.append(Breakpoint(len(texts), ttl_s, past_media=bool(media) and media[-1].texts == len(texts)))
    return Turn(role, tuple(texts), breakpoints=tuple(points), media=tuple(media))
