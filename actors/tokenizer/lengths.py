"""Tokenizing takes about a second a megabyte, so no request waits for a much longer one, nor for one that can't fit."""

from collections.abc import Callable, Sequence

import msgspec

from greenroom.messages.requests import Request

_LINES = {"huge": 512 << 10, "long": 32 << 10}  # The size in bytes from which each takes a request.
_BLOCK_CHARACTERS = 16 << 10
_USUAL_TOKEN_CHARACTERS = 8  # Twice what prose has, so a text that fits is seldom tokenized twice.
_SEAM_TOKENS = 128  # Far more than cutting a word in two adds.


def line_of(request: Request) -> str | None:
    """The line backstage in which it waits to be tokenized. None if it is short enough for the core's own thread."""
    size_bytes = len(msgspec.msgpack.encode((request.prompt, request.settings)))
    return next((line for line, least_bytes in _LINES.items() if size_bytes >= least_bytes), None)


def describe_limit(context_tokens: int) -> str:
    """Clients look for these words to tell that they should shorten their history."""
    return f"This model's maximum context length is {context_tokens} tokens"


def is_far_over(most_tokens: int, text: str, encode: Callable[[str], Sequence[int]]) -> bool:
    """Reads only as many blocks as it takes. Their count is not quite the text's, so it needs twice the limit."""
    if len(text) <= max(4 * _BLOCK_CHARACTERS, most_tokens * _USUAL_TOKEN_CHARACTERS):
        return False
    tokens = 0
    for start in range(0, len(text), _BLOCK_CHARACTERS):
        tokens += len(encode(text[start : start + _BLOCK_CHARACTERS])) - _SEAM_TOKENS
        if tokens > 2 * most_tokens:
            return True
    return False
