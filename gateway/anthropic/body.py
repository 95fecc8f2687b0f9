"""The bodies of `/v1/messages` and `/v1/messages/count_tokens`."""

from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta
from msgspec.structs import replace

from greenroom.gateway.anthropic.conversation import CacheControl, Content, Message, turns
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import validate
from greenroom.gateway.order import Order, StopStrings, refuse_given
from greenroom.gateway.tools import ToolName, toolset
from greenroom.messages.prompts import Breakpoint, Chat, Settings, Turn
from greenroom.messages.structure import Constraint, Tool, Toolset

_UNSUPPORTED = ("container", "mcp_servers", "compaction", "thread")


class ToolSpec(msgspec.Struct):
    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    cache_control: CacheControl | None = None

    def tool(self) -> Tool:
        if self.name is None or self.input_schema is None:
            raise ApiError("A tool needs a `name` and an `input_schema`.", "tools")
        return Tool(self.name, self.description or "", self.input_schema, bool(self.strict))


class ToolChoice(msgspec.Struct, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(msgspec.Struct, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    display: str | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(msgspec.Struct, frozen=True):
    effort: str | None = None
    format: OutputFormat | None = None


class CountTokens(Order, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    system: Content = ""
    tools: list[ToolSpec] = msgspec.field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice("auto")
    thinking: Thinking = Thinking("disabled")
    output_config: OutputConfig = OutputConfig()
    cache_control: CacheControl | None = None
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    @classmethod
    def read(cls, document: dict[str, Any]) -> Self:
        refuse_given(document, _UNSUPPORTED)
        return validate(document, cls)

    def chat(self) -> Chat:
        said = list(turns(self.system, self.messages))
        if said and said[-1].role == "assistant" and not (said[-1].texts or said[-1].media or said[-1].calls):
            said.pop()
        if not said:
            raise ApiError("`messages` has no content.", "messages")
        prefilled = said[-1].role == "assistant" and not said[-1].calls
        arguments: dict[str, Any] = {"enable_thinking": self.thinking.type != "disabled"}
        if self.output_config.effort:
            arguments["reasoning_effort"] = self.output_config.effort
        return Chat(
            self._with_tool_marks(said),
            self._toolset(),
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            template_arguments=arguments | self.chat_template_kwargs,
        )

    def _with_tool_marks(self, said: list[Turn]) -> tuple[Turn, ...]:
        """Templates write tools somewhere before the first message, so a marked tool keeps all that comes before it."""
        if ttl_s := max((spec.cache_control.ttl_s for spec in self.tools if spec.cache_control), default=0):
            at = next((at for at, turn in enumerate(said) if turn.role != "system"), 0)
            said[at] = replace(said[at], breakpoints=(Breakpoint(0, ttl_s), *said[at].breakpoints))
        return tuple(said)

    def _toolset(self) -> Toolset:
        # Any other type names a tool that only Anthropic's servers run, or whose schema only its models know.
        tools = [spec.tool() for spec in self.tools if spec.type in (None, "custom")]
        choice = self.tool_choice
        if choice.type == "tool":
            if choice.name is None:
                raise ApiError("A `tool_choice` of type `tool` needs a `name`.", "tool_choice")
            return toolset(tools, named=choice.name)
        mode = "required" if choice.type == "any" else choice.type
        return toolset(tools, mode, parallel=not choice.disable_parallel_tool_use)


class CreateMessage(CountTokens, kw_only=True):
    max_tokens: Annotated[int, Meta(ge=0)]  # 0 only fills the cache.
    stop_sequences: StopStrings = ()
    output_format: OutputFormat | None = None  # The older place of `output_config.format`.

    def settings(self) -> Settings:
        wanted = self.output_config.format or self.output_format
        return self.shared_settings(
            Constraint("json", wanted.schema) if wanted else None,
            self.stop_sequences,
            max_tokens=max(1, self.max_tokens),
            retention_s=self.cache_control.ttl_s if self.cache_control else 0,
            fit_max_tokens=True,  # The field is required, so clients fill it with what Claude allows.
        )
