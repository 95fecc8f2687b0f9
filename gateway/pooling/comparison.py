"""Scoring documents against queries: a cross-encoder reads each pair, and an embedder gives their cosine."""

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from greenroom.gateway.errors import ApiError
from greenroom.gateway.pooling.order import PoolingOrder, floats
from greenroom.messages.pooling import Passage, Pooler


class Texts(NamedTuple):
    param: str
    texts: Sequence[str]

    def named(self) -> list[tuple[str, str]]:
        if len(self.texts) == 1:
            return [(self.param, self.texts[0])]
        return [(f"{self.param}[{index}]", text) for index, text in enumerate(self.texts)]


class Comparison:
    """There is one query, or one for each document. `members` has, for each score, the passages that it comes from."""

    def __init__(self, order: PoolingOrder, pooler: Pooler, queries: Texts, documents: Texts) -> None:
        if len(pooler.labels) > 1:
            raise ApiError(f"A score needs a model with one label, and this has {len(pooler.labels)}.", "model")
        asked, count = queries.named(), len(documents.texts)
        if len(asked) not in (1, count):
            reason = f"`{queries.param}` must be one text, or one for each of the {count} in `{documents.param}`."
            raise ApiError(reason, queries.param)
        for field in (field for field, text in asked if not text):
            raise ApiError(f"`{field}` is empty.", queries.param)
        pairs = [(index % len(asked), field, text) for index, (field, text) in enumerate(documents.named())]
        self.passages: list[Passage]
        self.members: list[tuple[int, ...]]
        if pooler.labels:
            self.passages = [order.passage(field, asked[query][1], pair=text) for query, field, text in pairs]
            self.members = [(index,) for index in range(count)]
            return
        as_query = {"prompt_name": order.prompt_name or _prompt_name(pooler, "query"), "most_document_tokens": None}
        as_document = {"prompt_name": _prompt_name(pooler, "document", "passage", "corpus")}
        self.passages = [order.passage(field, text, activates=True, **as_query) for field, text in asked]
        self.passages += [order.passage(field, text, activates=True, **as_document) for _, field, text in pairs]
        self.members = [(query, len(asked) + index) for index, (query, _, _) in enumerate(pairs)]

    def scores(self, vectors: Sequence[bytes]) -> list[float]:
        """From each passage's vector."""
        owns = ([floats(vectors[index]) for index in members] for members in self.members)
        return [own[0][0] if len(own) == 1 else math.fsum(map(mul, *own)) for own in owns]


def ranking(scores: Sequence[float], top_n: int | None) -> list[int]:
    """Best first, and ties in their order."""
    return sorted(range(len(scores)), key=lambda index: -scores[index])[: top_n or None]


def _prompt_name(pooler: Pooler, *names: str) -> str | None:
    prompts = dict(pooler.prompts)
    return next((name for name in names if prompts.get(name)), None)
