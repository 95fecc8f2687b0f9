"""A chat's messages and tools, as `/v1/chat/completions` and `/tokenize` take them."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from greenroom.gateway.errors import ApiError
from greenroom.gateway.media.content import Said, turn_of
from greenroom.gateway.openai.caching import CacheBreakpoint, ttl_of
from greenroom.gateway.tools import ToolName, toolset
from greenroom.messages.media import MediaKind, Medium
from greenroom.messages.prompts import Call, Chat, Turn
from greenroom.messages.structure import Tool, Toolset

Detail = Literal["auto", "low", "high", "original"]  # A hint, which changes nothing: the checkpoint sets the sizes.


class Link(msgspec.Struct):
    url: str
    detail: Detail | None = None


class Part(msgspec.Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: Link | str | None = None
    video_url: Link | str | None = None
    prompt_cache_breakpoint: CacheBreakpoint | None = None

    def said(self) -> Said:
        content: str | Medium | None
        match self.type:
            case "text" | "input_text" | "output_text":
                field, content = "text", self.text
            case "refusal":
                field, content = "refusal", self.refusal
            case "image_url" | "input_image":
                field, content = "image_url", _medium("image", self.image_url)
            case "video_url":
                field, content = "video_url", _medium("video", self.video_url)
            case _:
                reason = f"A part of type `{self.type[:50]}` is not supported: send `text`, `image_url` or `video_url`."
                raise ApiError(reason, "messages", code="unsupported_parameter")
        if content is None:
            raise ApiError(f"A part of type `{self.type}` needs `{field}`.", "messages")
        return Said(content, ttl_of(self.prompt_cache_breakpoint))


def _medium(kind: MediaKind, link: Link | str | None) -> Medium | None:
    url = link.url if isinstance(link, Link) else link
    return Medium(kind, url=url) if url else None


class FunctionCall(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] | None = None

    def call(self, call_id: str) -> Call:
        arguments = self.arguments or "{}"
        return Call(
            call_id, self.name, arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
        )


class ToolCall(msgspec.Struct):
    function: FunctionCall
    id: str | None = None


class Message(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Part | str] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: FunctionCall | None = None

    def turn(self) -> Turn:
        if self.content is None and self.role not in ("assistant", "function"):
            raise ApiError(f"A {self.role} message needs `content`.", "messages")
        parts = [self.content] if isinstance(self.content, str) else self.content or []
        thought = self.reasoning or self.reasoning_content
        calls = [call.function.call(call.id or "") for call in self.tool_calls or ()]
        calls += [self.function_call.call("")] if self.function_call else []
        role = {"developer": "system", "function": "tool"}.get(self.role, self.role)  # The names that templates know.
        turn = turn_of(role, (Said(part) if isinstance(part, str) else part.said() for part in parts))
        return replace(turn, name=self.name, thought=thought, calls=tuple(calls), call_id=self.tool_call_id)


class Function(msgspec.Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class FunctionTool(msgspec.Struct):
    function: Function
    type: Literal["function"] = "function"


class AllowedTools(msgspec.Struct):
    mode: Literal["auto", "required"]
    tools: list[FunctionTool]


class ToolChoice(msgspec.Struct):
    function: Function | None = None
    allowed_tools: AllowedTools | None = None


class Conversation(msgspec.Struct, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    tools: list[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[Function] = []  # The older form of the three above.
    function_call: Literal["auto", "none"] | Function = "auto"
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None

    def chat(self) -> Chat:
        if self.add_generation_prompt and self.continue_final_message:
            reason = "`add_generation_prompt` and `continue_final_message` can't both be true."
            raise ApiError(reason, "continue_final_message")
        return Chat(
            tuple(message.turn() for message in self.messages),
            self._toolset(),
            self.add_generation_prompt is not False and not self.continue_final_message,
            self.continue_final_message,
            self.add_special_tokens,
            effort_arguments(self.reasoning_effort) | self.chat_template_kwargs,
        )

    def _toolset(self) -> Toolset:
        functions = self.functions or [tool.function for tool in self.tools]
        tools = [Tool(f.name, f.description or "", f.parameters, bool(f.strict)) for f in functions]
        parallel = self.parallel_tool_calls and not self.functions
        match self.function_call if self.functions else self.tool_choice:
            case Function(name=name) | ToolChoice(function=Function(name=name)):
                return toolset(tools, named=name)
            case ToolChoice(allowed_tools=AllowedTools(mode=mode, tools=allowed)):
                return toolset(tools, mode, among=[tool.function.name for tool in allowed], parallel=parallel)
            case "auto" | "none" | "required" as mode:
                return toolset(tools, mode, parallel=parallel)
        raise ApiError("`tool_choice` needs a `function` or `allowed_tools`.", "tool_choice")


def effort_arguments(effort: str | None) -> dict[str, Any]:
    """gpt-oss's template reads the effort, and Qwen's whether to think at all."""
    return {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
