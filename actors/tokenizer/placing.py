"""A chat with media in it: its text with their tokens in place, and where those stand among its ids."""

from collections.abc import Sequence
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from greenroom.messages.media import Span
from greenroom.messages.prompts import Chat
from greenroom.models.processors.processor import ChatProcessor, Prepared
from greenroom.models.tokenizer import MediaRenderer


class Placing:
    """A client's text may spell a token that stands for media, as an SVG does `<image>`, and that must stay text.

    So a seam is put into each such word before the template sees it, and the text is tokenized from seam to seam.
    """

    def __init__(self, chat: Chat, media: Sequence[Prepared], processor: ChatProcessor, encoder: MediaRenderer) -> None:
        self._processor = processor
        self._encoder = encoder
        self._media = [media[number] for number in encoder.media_order(chat)]
        self._seam = "qz" + blake2b(msgspec.msgpack.encode(chat), digest_size=8).hexdigest()  # No chat has its own.

    def render(self, chat: Chat, now_s: int) -> list[str]:
        """The parts between the seams. The chat may differ from the first in its words."""
        written = sewn = msgspec.json.encode(chat)
        for token in self._processor.reserved:
            sewn = sewn.replace(token.encode(), (token[0] + self._seam + token[1:]).encode())
        chat = chat if sewn == written else msgspec.json.decode(sewn, type=Chat)
        text = self._encoder.render_media(chat, now_s, self._processor.marks)
        return self._processor.expand(text, self._media).split(self._seam)

    def spans(self, ids: Sequence[int]) -> tuple[Span, ...]:
        return self._processor.spans(ids, self._media)


def keep_last(ids: tuple[int, ...], spans: Sequence[Span], most: int) -> tuple[tuple[int, ...], tuple[Span, ...]]:
    """A span that would be cut is left out whole."""
    cut = max(0, len(ids) - most)
    cut = next((span.end for span in spans if span.start < cut < span.end), cut)
    return ids[cut:], tuple(replace(span, start=span.start - cut) for span in spans if span.start >= cut)
