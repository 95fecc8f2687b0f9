"""Each route's body: the passages that it asks for, and the reply that their vectors make."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
from msgspec import Meta

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.desk import MAX_COPIED_BYTES
from greenroom.gateway.order import PromptList, Seconds, is_one_prompt
from greenroom.gateway.pooling import shapes
from greenroom.gateway.pooling.comparison import Comparison, Texts, ranking
from greenroom.gateway.pooling.order import Input, PoolingOrder, floats
from greenroom.messages.model import Task
from greenroom.messages.pooling import Passage, Pooler

MAX_INPUTS = 2048  # As OpenAI's.


class Work(NamedTuple):
    passages: list[Passage]
    fields: Callable[[Sequence[bytes]], dict[str, Any]]  # Of the reply, from each passage's vector.


class Body(PoolingOrder, kw_only=True):
    id_prefix: ClassVar[str]
    tasks: ClassVar[tuple[Task, ...]]
    summary: ClassVar[str]
    reply: ClassVar[type]

    timeout: Seconds | None = None

    def work(self, pooler: Pooler) -> Work:
        raise NotImplementedError

    def _inputs(self, given: str | list[Any], *, takes_pairs: bool) -> list[Passage]:
        one = is_one_prompt(given)
        _check_count("input", 1 if one else len(given))
        try:
            inputs = msgspec.convert([given] if one else given, list[Input])
        except msgspec.ValidationError as error:
            raise ApiError("`input` must be a string, a list of token ids, or a list of those.", "input") from error
        fields = ["input"] if one else [f"input[{index}]" for index in range(len(inputs))]
        return [self.read(field, own, takes_pairs=takes_pairs) for field, own in zip(fields, inputs, strict=True)]

    def _compare(self, pooler: Pooler, queries: Texts, documents: Texts) -> Comparison:
        _check_count(documents.param, len(documents.texts))
        comparison = Comparison(self, pooler, queries, documents)
        if (characters := sum(len(passage.text) for passage in comparison.passages)) > MAX_COPIED_BYTES:
            reason = f"`{queries.param}` is too long for so many documents: its copies take {characters} characters"
            raise ApiError(f"{reason}, and the most is {MAX_COPIED_BYTES}.", queries.param)
        return comparison


class Embeddings(Body, kw_only=True):
    id_prefix, tasks = "embd", ("embed",)
    summary, reply = "Embed texts or lists of token ids", shapes.EmbeddingsReply

    input: str | PromptList
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"

    def work(self, pooler: Pooler) -> Work:
        return Work(self._inputs(self.input, takes_pairs=False), self._fields)

    def _fields(self, vectors: Sequence[bytes]) -> dict[str, Any]:
        data = [{"object": "embedding", "index": index, "embedding": self._spell(x)} for index, x in enumerate(vectors)]
        return {"object": "list", "data": data}

    def _spell(self, vector: bytes) -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(floats(vector) if self.encoding_format == "float" else vector))


class Classify(Body, kw_only=True):
    id_prefix, tasks = "classify", ("classify",)
    summary, reply = "Classify texts, lists of token ids or pairs of texts", shapes.ClassifyReply

    input: str | list[Any]

    def work(self, pooler: Pooler) -> Work:
        return Work(self._inputs(self.input, takes_pairs=True), partial(self._fields, pooler.labels))

    def _fields(self, labels: Sequence[str], vectors: Sequence[bytes]) -> dict[str, Any]:
        data = [
            {"index": index, "label": labels[probs.index(max(probs))], "probs": probs, "num_classes": len(probs)}
            for index, probs in enumerate(map(floats, vectors))
        ]
        return {"object": "list", "data": data}


class Score(Body, kw_only=True):
    """vLLM has had several names for the two sides."""

    id_prefix, tasks = "score", ("embed", "classify")
    summary, reply = "Score pairs of texts", shapes.ScoreReply

    text_1: str | list[str] | None = None
    text_2: str | list[str] | None = None
    data_1: str | list[str] | None = None
    data_2: str | list[str] | None = None
    queries: str | list[str] | None = None
    documents: str | list[str] | None = None
    items: str | list[str] | None = None

    def work(self, pooler: Pooler) -> Work:
        sides = self._side("text_1", "queries", "data_1"), self._side("text_2", "documents", "items", "data_2")
        comparison = self._compare(pooler, *sides)
        return Work(comparison.passages, lambda vectors: self._fields(comparison.scores(vectors)))

    def _side(self, *names: str) -> Texts:
        given = {name: texts for name in names if (texts := getattr(self, name)) is not None}
        if len(given) != 1:
            raise ApiError(f"Give exactly one of {', '.join(f'`{name}`' for name in names)}.", names[0])
        name, texts = given.popitem()
        return Texts(name, [texts] if isinstance(texts, str) else texts)

    def _fields(self, scores: Sequence[float]) -> dict[str, Any]:
        data = [{"object": "score", "index": index, "score": score} for index, score in enumerate(scores)]
        return {"object": "list", "data": data}


class Rerank(Body, kw_only=True):
    id_prefix, tasks = "rerank", ("embed", "classify")
    summary, reply = "Rank documents for a query", shapes.RerankReply

    query: str
    documents: list[str | dict[str, Any]]
    top_n: Annotated[int, Meta(ge=0)] = 0  # 0 is all.
    return_documents: bool = True
    rank_fields: Annotated[tuple[Literal["text"], ...], Meta(max_length=1)] = ()

    def work(self, pooler: Pooler) -> Work:
        documents = [{"text": given} if isinstance(given, str) else given for given in self.documents]
        for index in (index for index, document in enumerate(documents) if not isinstance(document.get("text"), str)):
            raise ApiError(f"`documents[{index}]` must be a string, or an object with a `text`.", "documents")
        texts = [document["text"] for document in documents]
        comparison = self._compare(pooler, Texts("query", [self.query]), Texts("documents", texts))
        return Work(comparison.passages, lambda vectors: self._fields(documents, comparison.scores(vectors)))

    def _fields(self, documents: Sequence[dict[str, Any]], scores: Sequence[float]) -> dict[str, Any]:
        results = [
            {"index": index, "relevance_score": scores[index]}
            | ({"document": documents[index]} if self.return_documents else {})
            for index in ranking(scores, self.top_n)
        ]
        return {"results": results}


def _check_count(param: str, count: int) -> None:
    if not 0 < count <= MAX_INPUTS:
        raise ApiError(f"`{param}` must have from 1 to {MAX_INPUTS} items, and it has {count}.", param)
