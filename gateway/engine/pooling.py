"""One call of `embed`, `classify`, `score` or `rerank`, with no I/O."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, Literal, TypedDict, TypeVar

import msgspec

from greenroom.gateway.catalog import Catalog
from greenroom.gateway.engine import documents
from greenroom.gateway.engine.courier import Post
from greenroom.gateway.engine.errors import EngineError, InvalidRequestError, error_of, refusing
from greenroom.gateway.engine.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    Output,
    PoolingRequestOutput,
    RerankResult,
    ScoringOutput,
)
from greenroom.gateway.engine.prompts import each_prompt
from greenroom.gateway.errors import ApiError
from greenroom.gateway.pooling.comparison import Comparison, Texts, ranking
from greenroom.gateway.pooling.order import Input, PoolingOrder, floats
from greenroom.messages.model import ModelInfo, Task
from greenroom.messages.pooling import Passage, Pooler
from greenroom.messages.requests import Delta, Encoded, Failed, Request

Result = TypeVar("Result")
OneOrMany = str | Iterable[str]
Vectors = list[PoolingRequestOutput[bytes]]  # One for each passage.


class PoolingOptions(TypedDict, total=False):
    """As in a request to `/v1/embeddings` or `/score`."""

    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None
    max_tokens_per_doc: int | None
    add_special_tokens: bool
    prompt_name: str | None
    dimensions: int | None
    use_activation: bool | None
    model: str
    cache_salt: str
    priority: int


class _Wrapped(msgspec.Struct, forbid_unknown_fields=True):
    prompt: Input = ""
    prompt_token_ids: tuple[int, ...] = ()


class _Text(msgspec.Struct):
    text: str


class _Top(msgspec.Struct):
    top_n: int = 0


class PoolingCall(Generic[Result]):
    def __init__(self, requests: list[Request], conclude: Callable[[Vectors], list[Result]], first: int) -> None:
        """An error counts prompts from the request at `first`: those before it are an embedder's queries."""
        self.requests = requests
        self.unfinished = len(requests)
        self._conclude = conclude
        self._first = first
        self._ids: dict[int, tuple[int, ...]] = {}
        self._deltas: dict[int, Delta] = {}

    def take(self, post: Post) -> Iterator[None]:
        """Yields once for each request that has finished."""
        if isinstance(post, EngineError):
            raise post
        for place, message in post:
            match message:
                case Encoded() if message.job:
                    self._ids[place] = message.job.prompt_ids
                case Delta():
                    self._deltas[place] = message
                    self.unfinished -= 1
                    yield
                case Failed():
                    raise error_of(message, place - self._first if place >= self._first else place)

    def results(self) -> list[Result]:
        vectors = [
            PoolingRequestOutput(
                outputs=delta.vector or b"",
                prompt_token_ids=list(self._ids[place]),
                num_cached_tokens=delta.cached_tokens,
            )
            for place, delta in sorted(self._deltas.items())
        ]
        return self._conclude(vectors)


class PoolingCalls:
    """Makes the calls, and refuses those that the model can't serve."""

    def __init__(self, model: ModelInfo, catalog: Catalog) -> None:
        self._model = model
        self._catalog = catalog

    def embed(self, prompts: Any, options: PoolingOptions) -> PoolingCall[PoolingRequestOutput[EmbeddingOutput]]:
        self._pooler("embed", "embed")
        return self._each(prompts, options, lambda vector: EmbeddingOutput(embedding=vector))

    def classify(
        self, prompts: Any, options: PoolingOptions
    ) -> PoolingCall[PoolingRequestOutput[ClassificationOutput]]:
        labels = self._pooler("classify", "classify").labels
        return self._each(prompts, options, lambda x: ClassificationOutput(probs=x, label=labels[x.index(max(x))]))

    def score(
        self, queries: OneOrMany, texts: OneOrMany, options: PoolingOptions
    ) -> PoolingCall[PoolingRequestOutput[ScoringOutput]]:
        def conclude(comparison: Comparison, vectors: Vectors) -> list[PoolingRequestOutput[ScoringOutput]]:
            scores = comparison.scores([vector.outputs for vector in vectors])
            return [
                _joined(ScoringOutput(score=score), [vectors[index] for index in members])
                for score, members in zip(scores, comparison.members, strict=True)
            ]

        return self._compare("score", _texts("queries", queries), _texts("documents", texts), options, conclude)

    def rerank(
        self, query: str, texts: OneOrMany, top_n: int | None, options: PoolingOptions
    ) -> PoolingCall[RerankResult]:
        with refusing():
            if (most := documents.read({"top_n": top_n}, _Top).top_n) < 0:
                raise ApiError("`top_n` can't be negative.", "top_n")
        given = _texts("documents", texts)

        def conclude(comparison: Comparison, vectors: Vectors) -> list[RerankResult]:
            scores = comparison.scores([vector.outputs for vector in vectors])
            best = ranking(scores, most)
            return [RerankResult(index=i, document=given.texts[i], relevance_score=scores[i]) for i in best]

        return self._compare("rerank", _texts("query", [query]), given, options, conclude)

    def _pooler(self, method: str, *tasks: Task) -> Pooler:
        if not self._model.pooler or self._model.task not in tasks:
            reason = f"`{method}` needs a model that can {' or '.join(tasks)}, and this one can {self._model.task}."
            raise InvalidRequestError(reason, param="model")
        return self._model.pooler

    def _each(
        self, prompts: Any, options: PoolingOptions, output: Callable[[list[float]], Output]
    ) -> PoolingCall[PoolingRequestOutput[Output]]:
        order, passages = _order(options), []
        for index, given in enumerate(each_prompt(prompts)):
            with refusing(index):
                wrapped = documents.read(given if isinstance(given, dict) else {"prompt": given}, _Wrapped)
                own = wrapped.prompt_token_ids or wrapped.prompt
                passages.append(order.read("prompt", own, takes_pairs=self._model.task == "classify"))
        return self._call(order, passages, lambda vectors: [_joined(output(floats(x.outputs)), [x]) for x in vectors])

    def _compare(
        self,
        method: str,
        queries: Texts,
        texts: Texts,
        options: PoolingOptions,
        conclude: Callable[[Comparison, Vectors], list[Result]],
    ) -> PoolingCall[Result]:
        pooler, order = self._pooler(method, "embed", "classify"), _order(options)
        with refusing():
            comparison = Comparison(order, pooler, queries, texts)
        first = len(comparison.passages) - len(texts.texts)
        return self._call(order, comparison.passages, lambda vectors: conclude(comparison, vectors), first)

    def _call(
        self,
        order: PoolingOrder,
        passages: Sequence[Passage],
        conclude: Callable[[Vectors], list[Result]],
        first: int = 0,
    ) -> PoolingCall[Result]:
        with refusing():
            settings = msgspec.structs.replace(order.settings(), adapter=self._catalog.find(order.model))
        now_ns = time.time_ns()
        requests = [Request("", passage, settings, arrived_ns=now_ns + i) for i, passage in enumerate(passages)]
        return PoolingCall(requests, conclude, first)


def _order(options: PoolingOptions) -> PoolingOrder:
    documents.check_keywords("Pooling", options, PoolingOptions)
    with refusing():
        return documents.read(options, PoolingOrder)


def _texts(param: str, given: OneOrMany) -> Texts:
    texts = []
    for index, text in enumerate(each_prompt(given)):
        with refusing(index):
            texts.append(documents.read({"text": text}, _Text).text)
    return Texts(param, texts)


def _joined(output: Output, vectors: Vectors) -> PoolingRequestOutput[Output]:
    ids = [token for vector in vectors for token in vector.prompt_token_ids]
    cached_tokens = sum(vector.num_cached_tokens for vector in vectors)
    return PoolingRequestOutput(outputs=output, prompt_token_ids=ids, num_cached_tokens=cached_tokens)
