"""The replies of chat and completions, as `/openapi.json` describes them. Tests hold real replies to these."""

from typing import Literal, NotRequired, TypedDict

from greenroom.gateway.logprobs import RankedLogprob, TokenLogprobs


class PromptTokensDetails(TypedDict):
    cached_tokens: int
    cache_write_tokens: int


class Usage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class _OfThePrompt(TypedDict, total=False):
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, RankedLogprob] | None]


class _Choice(_OfThePrompt):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "function_call"] | None
    stop_reason: str | int | None
    token_ids: NotRequired[list[int]]


class _Head(TypedDict):
    id: str
    created: int
    model: str
    system_fingerprint: str
    seed: int


class CalledFunction(TypedDict):
    name: NotRequired[str]
    arguments: str


class CalledTool(TypedDict):
    """A stream numbers each call, and gives its id, type and name once."""

    index: NotRequired[int]
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


class _Said(TypedDict, total=False):
    reasoning: str
    reasoning_content: str
    tool_calls: list[CalledTool]
    function_call: CalledFunction


class ChatMessage(_Said):
    role: Literal["assistant"]
    content: str | None
    refusal: None


class ChatDelta(_Said, total=False):
    role: Literal["assistant"]
    content: str


class ChatLogprobs(TypedDict):
    content: list[TokenLogprobs]
    refusal: None


class ChatChoice(_Choice):
    message: ChatMessage
    logprobs: ChatLogprobs | None


class ChatChunkChoice(_Choice):
    delta: ChatDelta
    logprobs: ChatLogprobs | None


class ChatReply(_Head, _OfThePrompt):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: Usage


class ChatChunk(_Head, _OfThePrompt):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    usage: NotRequired[Usage]


class CompletionLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(_Choice):
    text: str
    logprobs: CompletionLogprobs | None


class CompletionReply(_Head):
    """Also a chunk of a stream, which has `usage` only if that was asked for."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: NotRequired[Usage]
