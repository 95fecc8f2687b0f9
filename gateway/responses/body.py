"""The body of `POST /v1/responses`, which a WebSocket's `response.create` has too."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

import msgspec
from msgspec import Meta

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import validate
from greenroom.gateway.http.route import Fields
from greenroom.gateway.openai.caching import CacheOptions, Retention
from greenroom.gateway.openai.conversation import effort_arguments
from greenroom.gateway.order import Order, TokenCount, TopLogprobs, refuse_given
from greenroom.gateway.responses.items import Id, Item, Message, Reference, turns, typed
from greenroom.gateway.responses.tools import Toolbox, ToolChoice, ToolSpec
from greenroom.messages.prompts import Chat, Settings, Turn
from greenroom.messages.structure import Constraint

_UNSUPPORTED = ("background", "conversation", "prompt", "context_management", "moderation")

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class TextFormat(msgspec.Struct, omit_defaults=True, frozen=True):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    description: str | None = None
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def constraint(self) -> Constraint | None:
        if self.type != "json_schema":
            return Constraint("json_object") if self.type == "json_object" else None
        if self.schema is None:
            raise ApiError("A `text.format` of type `json_schema` needs a `schema`.", "text")
        return Constraint("json", self.schema)


class TextOptions(msgspec.Struct, frozen=True):
    format: TextFormat | None = TextFormat("text")


class ReasoningOptions(msgspec.Struct, frozen=True):
    effort: str | None = None


class CreateResponse(Order, kw_only=True):
    input: list[Item | Reference] = msgspec.field(default_factory=list)
    instructions: str | None = None
    previous_response_id: Id | None = None
    store: bool = True
    generate: bool = True
    prompt_cache_options: CacheOptions = CacheOptions()
    prompt_cache_retention: Retention | None = None
    tools: list[ToolSpec] = msgspec.field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: TokenCount | None = None
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = msgspec.field(default_factory=list)
    top_logprobs: TopLogprobs = 0
    metadata: Metadata = msgspec.field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = msgspec.field(default_factory=dict)

    @classmethod
    def read(cls, document: dict[str, Any]) -> Self:
        refuse_given(document, _UNSUPPORTED)
        return validate(document | {"input": typed(document.get("input"))}, cls)

    @property
    def generates(self) -> bool:
        return self.generate and not self.prompt_cache_options.prewarm

    def chat(self, items: Sequence[Item]) -> Chat:
        said = [Turn("system", (self.instructions,))] if self.instructions else []
        said += turns(items)
        if not self.generates and all(turn.role == "system" for turn in said):
            said.append(Turn("user"))  # Some templates refuse a conversation with no user in it.
        if not said:
            raise ApiError("`input` is missing or empty.", "input")
        return Chat(
            tuple(said),
            Toolbox(self.tools).toolset(self.tool_choice, self.parallel_tool_calls),
            template_arguments=effort_arguments(self.reasoning.effort) | self.chat_template_kwargs,
        )

    def settings(self) -> Settings:
        scored = self.top_logprobs or "message.output_text.logprobs" in self.include
        settings = self.shared_settings(
            self.text.format.constraint() if self.text.format else None,
            max_tokens=self.max_output_tokens,
            retention_s=self.prompt_cache_options.retention_s(self.prompt_cache_retention),
            top_logprobs=self.top_logprobs if scored else None,
            truncate_prompt_tokens=self.truncate_prompt_tokens or (-1 if self.truncation == "auto" else None),
        )
        # The engine has no other way to compute a prompt than to ask for a token after it.
        return settings if self.generates else msgspec.structs.replace(settings, max_tokens=1, min_tokens=0)


class _AsGiven(TypedDict, total=False):
    input: str | list[Item | Reference]


FIELDS = Fields([CreateResponse, _AsGiven], untagged=[Message, Reference])
