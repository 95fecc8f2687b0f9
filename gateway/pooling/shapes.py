"""The replies of the routes that pool, as `/openapi.json` describes them. Tests hold real replies to these."""

from typing import Any, Literal, NotRequired, TypedDict


class CachedTokens(TypedDict):
    cached_tokens: int


class PoolingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int
    prompt_tokens_details: CachedTokens


class _Reply(TypedDict):
    id: str
    created: int
    model: str
    usage: PoolingUsage
    system_fingerprint: str


class _List(_Reply):
    object: Literal["list"]


class Embedding(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | bytes


class EmbeddingsReply(_List):
    data: list[Embedding]


class Classification(TypedDict):
    index: int
    label: str
    probs: list[float]
    num_classes: int


class ClassifyReply(_List):
    data: list[Classification]


class PairScore(TypedDict):
    object: Literal["score"]
    index: int
    score: float


class ScoreReply(_List):
    data: list[PairScore]


class RankedDocument(TypedDict):
    index: int
    relevance_score: float
    document: NotRequired[dict[str, Any]]


class RerankReply(_Reply):
    results: list[RankedDocument]
