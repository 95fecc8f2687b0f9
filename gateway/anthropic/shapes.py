"""Anthropic's message and its events."""

from typing import Any, Literal, TypedDict

from msgspec import Struct

StopReason = Literal["end_turn", "max_tokens", "model_context_window_exceeded", "stop_sequence", "tool_use"]


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


class TextDelta(Struct, tag="text_delta"):
    text: str


class ThinkingDelta(Struct, tag="thinking_delta"):
    thinking: str


class SignatureDelta(Struct, tag="signature_delta"):
    signature: str


class InputDelta(Struct, tag="input_json_delta"):
    partial_json: str


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class CacheCreation(Struct):
    ephemeral_5m_input_tokens: int
    ephemeral_1h_input_tokens: int


class MessageUsage(Struct):
    """The three counts of input add up to the prompt."""

    input_tokens: int
    cache_read_input_tokens: int
    cache_creation_input_tokens: int
    cache_creation: CacheCreation
    output_tokens: int


class Ending(Struct):
    stop_reason: StopReason | None
    stop_sequence: str | None


class MessageReply(Ending, tag="message"):
    id: str
    role: Literal["assistant"]
    model: str
    content: list[ContentBlock]
    usage: MessageUsage
    seed: int
    system_fingerprint: str


class Event(Struct):
    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)


class MessageStart(Event, tag="message_start"):
    message: MessageReply


class BlockStart(Event, tag="content_block_start"):
    index: int
    content_block: ContentBlock


class BlockDelta(Event, tag="content_block_delta"):
    index: int
    delta: TextDelta | ThinkingDelta | SignatureDelta | InputDelta


class BlockStop(Event, tag="content_block_stop"):
    index: int


class MessageDelta(Event, tag="message_delta"):
    delta: Ending
    usage: MessageUsage


class MessageStop(Event, tag="message_stop"):
    pass


class TokenCount(Struct):
    input_tokens: int


class AnthropicErrorDetail(TypedDict):
    type: str
    message: str


class AnthropicError(TypedDict):
    type: Literal["error"]
    error: AnthropicErrorDetail


EVENTS = (MessageStart, BlockStart, BlockDelta, BlockStop, MessageDelta, MessageStop, AnthropicError)
