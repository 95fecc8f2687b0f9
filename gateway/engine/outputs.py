"""What the Python API returns. The names are vLLM's, where it has one."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

Output = TypeVar("Output")


@dataclass(frozen=True, kw_only=True, slots=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, unless the model wrote it badly or was cut short.


@dataclass(frozen=True, kw_only=True, slots=True)
class CompletionOutput:
    """One answer."""

    index: int
    text: str  # With no reasoning or tool call in it.
    reasoning: str
    tool_calls: list[ToolCall]
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    cumulative_logprob: float | None
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a message, to add to its conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        extras = {"reasoning": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {name: value for name, value in extras.items() if value}


@dataclass(frozen=True, kw_only=True, slots=True)
class RequestOutput:
    """One prompt's `n` answers."""

    prompt: str | None  # None for token ids or a conversation.
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    seed: int
    num_cached_tokens: int = field(compare=False)  # It depends on what ran before, and is no part of the answer.


@dataclass(frozen=True, kw_only=True, slots=True)
class Chunk:
    """One token of a stream, and the text that it makes certain."""

    prompt_index: int
    index: int  # Which of the prompt's `n` answers.
    token_id: int
    text: str
    reasoning: str
    logprobs: dict[int, Logprob] | None
    finish_reason: Literal["stop", "length", "tool_calls"] | None
    result: RequestOutput | None  # On a prompt's last chunk.


@dataclass(frozen=True, kw_only=True, slots=True)
class EmbeddingOutput:
    embedding: list[float]


@dataclass(frozen=True, kw_only=True, slots=True)
class ClassificationOutput:
    probs: list[float]
    label: str  # Of the likeliest class.


@dataclass(frozen=True, kw_only=True, slots=True)
class ScoringOutput:
    score: float


@dataclass(frozen=True, kw_only=True, slots=True)
class PoolingRequestOutput(Generic[Output]):
    """One input's embedding or classes, or one pair's score."""

    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int = field(compare=False)


@dataclass(frozen=True, kw_only=True, slots=True)
class RerankResult:
    index: int  # The document's place in the call.
    document: str
    relevance_score: float
