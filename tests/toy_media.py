"""Prompts with spans, for the toy model. A client writes a run of one of these tokens where a span should be."""

from itertools import groupby

from msgspec.structs import replace

from greenroom.actors.tokenizer.jobs import JobMaker
from greenroom.messages.media import Span
from greenroom.messages.prompts import TokenIds

PLACEHOLDER = 1
RED, BLUE, WHOLE_RED, WHOLE_BLUE = PICTURES = range(100, 104)
BOTH_WAYS = 104  # It stands for no medium. Its span is the whole prompt, as a text encoder's is.
PATCHES_PER_TOKEN = 4


def unpack(ids):
    """The ids that the model gets, in which pictures all look alike, and their spans."""
    spans, start = [], 0
    for token, run in groupby(ids):
        tokens = len(list(run))
        if token in PICTURES:
            spans.append(Span(start, tokens, token >= WHOLE_RED, str(token), patches=PATCHES_PER_TOKEN * tokens))
        start += tokens
    spans = [Span(0, len(ids), whole=True)] if BOTH_WAYS in ids else spans
    return tuple(PLACEHOLDER if token >= RED else token for token in ids), tuple(spans)


class ToyJobMaker(JobMaker):
    def encode(self, request, media=()):
        if not isinstance(request.prompt, TokenIds):
            return super().encode(request, media)
        ids, spans = unpack(request.prompt.ids)
        encoded = super().encode(replace(request, prompt=TokenIds(ids)))
        reads_cache = BOTH_WAYS not in request.prompt.ids
        return replace(encoded, job=encoded.job and replace(encoded.job, spans=spans, reads_cache=reads_cache))


def seen_ahead(chunk, position):
    """What a span adds to a token: its content, and the tokens that follow in a whole one."""
    for span in chunk.spans:
        if span.start <= position < span.end:
            ahead = chunk.tokens[position - chunk.start : span.end - chunk.start] if span.whole else ()
            return int(span.digest or 0), span.patches, *ahead
    return ()
