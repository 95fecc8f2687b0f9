"""A response and its events, as `/openapi.json` describes them. Tests hold real replies to these."""

from typing import Any, Literal, NotRequired, TypedDict

from msgspec import UNSET, Struct, UnsetType

from greenroom.gateway.http.route import ErrorDetail
from greenroom.gateway.logprobs import TokenLogprobs
from greenroom.gateway.openai.caching import Retention
from greenroom.gateway.openai.shapes import PromptTokensDetails
from greenroom.gateway.responses.body import Metadata, ReasoningOptions, TextOptions
from greenroom.gateway.responses.items import Item
from greenroom.gateway.responses.tools import ToolChoice, ToolSpec

Status = Literal["in_progress", "completed", "incomplete", "cancelled", "failed"]


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Any]
    logprobs: list[TokenLogprobs]


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class _Output(Struct):
    id: str
    status: Literal["in_progress", "completed", "incomplete"]


class OutputMessage(_Output, tag="message"):
    role: Literal["assistant"]
    content: list[OutputText]


class OutputReasoning(_Output, tag="reasoning"):
    summary: list[Any]
    content: list[ReasoningText]


class _OutputCall(_Output, kw_only=True):
    call_id: str
    name: str
    namespace: str | UnsetType = UNSET


class OutputFunctionCall(_OutputCall, tag="function_call"):
    arguments: str


class OutputCustomCall(_OutputCall, tag="custom_tool_call"):
    input: str


OutputItem = OutputMessage | OutputReasoning | OutputFunctionCall | OutputCustomCall


class OutputTokensDetails(TypedDict):
    reasoning_tokens: int


class ResponseUsage(TypedDict):
    input_tokens: int
    input_tokens_details: PromptTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class ResponseError(TypedDict):
    code: Literal["server_error"]
    message: str


class IncompleteDetails(TypedDict):
    reason: Literal["max_output_tokens"]


class Echoed(TypedDict):
    """The request's own fields."""

    instructions: str | None
    previous_response_id: str | None
    store: bool
    tool_choice: Literal["auto", "none", "required"] | ToolChoice
    parallel_tool_calls: bool
    text: TextOptions
    reasoning: ReasoningOptions
    max_output_tokens: int | None
    truncation: Literal["auto", "disabled"]
    top_logprobs: int
    metadata: Metadata
    prompt_cache_retention: Retention | None


class Response(Echoed):
    id: str
    object: Literal["response"]
    created_at: int
    model: str
    status: Status
    error: ResponseError | None
    incomplete_details: IncompleteDetails | None
    output: list[OutputItem]
    usage: ResponseUsage | None
    seed: int
    system_fingerprint: str
    temperature: float | None
    top_p: float | None
    tools: list[ToolSpec]
    background: bool


class _Event(TypedDict):
    sequence_number: int


class ResponseEvent(_Event):
    type: Literal[
        "response.created", "response.in_progress", "response.completed", "response.incomplete", "response.failed"
    ]
    response: Response


class ItemEvent(_Event):
    type: Literal["response.output_item.added", "response.output_item.done"]
    output_index: int
    item: OutputItem


class _Step(_Event):
    item_id: str
    output_index: int


class PartEvent(_Step):
    type: Literal["response.content_part.added", "response.content_part.done"]
    content_index: int
    part: OutputText | ReasoningText


class TextDeltaEvent(_Step):
    type: Literal["response.output_text.delta", "response.reasoning_text.delta"]
    content_index: int
    delta: str
    logprobs: NotRequired[list[TokenLogprobs]]


class TextDoneEvent(_Step):
    type: Literal["response.output_text.done", "response.reasoning_text.done"]
    content_index: int
    text: str
    logprobs: NotRequired[list[TokenLogprobs]]


class CallDeltaEvent(_Step):
    type: Literal["response.function_call_arguments.delta", "response.custom_tool_call_input.delta"]
    delta: str


class ArgumentsDoneEvent(_Step):
    type: Literal["response.function_call_arguments.done"]
    name: str
    arguments: str


class InputDoneEvent(_Step):
    type: Literal["response.custom_tool_call_input.done"]
    input: str


class ErrorEvent(_Event):
    type: Literal["error"]
    message: str
    param: str | None
    code: str | None
    error: ErrorDetail


EVENTS = (
    *(ResponseEvent, ItemEvent, PartEvent, TextDeltaEvent, TextDoneEvent),
    *(CallDeltaEvent, ArgumentsDoneEvent, InputDoneEvent, ErrorEvent),
)


class InputTokens(TypedDict):
    object: Literal["response.input_tokens"]
    input_tokens: int


class Deleted(TypedDict):
    id: str
    object: Literal["response.deleted"]
    deleted: bool


class InputItems(TypedDict):
    object: Literal["list"]
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool
