"""Prompts with images, made and answered with no actors."""

from hashlib import sha256
from typing import NamedTuple

from tokenizers import Tokenizer

from greenroom.messages.media import Medium, Span
from greenroom.messages.sampling import Sampling
from greenroom.models.processors.processor import Prepared
from greenroom.models.processors.registry import load_processor
from greenroom.models.runner import Chunk
from greenroom.models.towers.gallery import Supply
from tests.models.tables import Tables
from tests.vision import file_of

GREEDY = Sampling(temperature=0, top_logprobs=5)


class Prompt(NamedTuple):
    ids: list[int]
    spans: tuple[Span, ...]


class Prompts:
    """It stands in for the tokenizer and the store."""

    def __init__(self, folder, scratch):
        self.processor, self.arrays, self._scratch = load_processor(folder), {}, scratch
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def prepare(self, image):
        digest = sha256(data := file_of(image)).hexdigest()
        (self._scratch / digest).write_bytes(data)
        self.arrays[digest] = self.processor.prepare("image", self._scratch / digest)
        return Prepared(Medium("image", digest), self.arrays[digest])

    def make(self, text, *images):
        media = [self.prepare(image) for image in images]
        ids = self._tokenizer.encode(self.processor.expand(text, media), add_special_tokens=False).ids
        return Prompt(ids, self.processor.spans(ids, media))

    def supply(self, step_patches=0, cache_tokens=0):
        return Supply(self.arrays.__getitem__, step_patches, cache_tokens)


def answer(arena, runner, prompt, count, **fields):
    """The prompt in one chunk, and then a greedy token at a time. Returns the picks."""
    tokens, tables, picks, start = list(prompt.ids), Tables(arena.info.cache_groups, range(arena.pages)), [], 0
    while len(picks) < count:
        pages = tables.for_chunk(start, len(tokens))
        picks += runner.run([Chunk(tokens[start:], start, pages, GREEDY, spans=prompt.spans, **fields)])
        start = len(tokens)
        tokens.append(picks[-1].token)
    return picks
