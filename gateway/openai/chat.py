"""`/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from greenroom.gateway.errors import ApiError
from greenroom.gateway.openai.generation import Generation, TokenCount, TopLogprobs, spell
from greenroom.messages.requests import Chat, Delta, Prompt, Scored, Settings


class Part(msgspec.Struct):
    type: str
    text: str | None = None


class Turn(msgspec.Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    tool_calls: list[Any] | None = None

    def for_template(self) -> dict[str, Any]:
        parts = [Part("text", self.content)] if isinstance(self.content, str) else self.content or []
        if self.tool_calls:
            raise ApiError("`tool_calls` is not supported.", "messages", code="unsupported_parameter")
        if self.content is None and self.role != "assistant":
            raise ApiError(f"A {self.role} message needs `content`.", "messages")
        if other := next((part for part in parts if part.type != "text" or part.text is None), None):
            raise ApiError(f"This model reads only text, and a part of type `{other.type}` has none.", "messages")
        return {
            "role": "system" if self.role == "developer" else self.role,  # Templates know it by its older name.
            "content": [{"type": "text", "text": part.text} for part in parts],
            **({"name": self.name} if self.name else {}),
        }


class ChatCompletion(Generation, kw_only=True):
    id_prefix = "chatcmpl"
    object_name = "chat.completion"
    chunk_name = "chat.completion.chunk"

    messages: Annotated[list[Turn], Meta(min_length=1)]
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    def prompts(self) -> list[Prompt]:
        opens_turn = (
            not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt
        )
        messages = tuple(turn.for_template() for turn in self.messages)
        return [Chat(messages, opens_turn, self.continue_final_message, self.chat_template_kwargs)]

    def settings(self) -> Settings:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        max_tokens = self.max_completion_tokens or self.max_tokens
        return self._settings(max_tokens, self.top_logprobs if self.logprobs else None)

    def writer(self) -> "ChatWriter":
        return ChatWriter()


class ChatWriter:
    def opening(self) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def piece(self, delta: Delta) -> dict[str, Any]:
        return {"delta": {"content": delta.text}, "logprobs": _logprobs([delta])}

    def whole(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        content = "".join(delta.text for delta in deltas)
        return {"message": {"role": "assistant", "content": content, "refusal": None}, "logprobs": _logprobs(deltas)}


def _logprobs(deltas: Sequence[Delta]) -> dict[str, Any] | None:
    content = [{**_entry(d.chosen), "top_logprobs": [_entry(other) for other in d.top]} for d in deltas if d.chosen]
    return {"content": content, "refusal": None} if content else None


def _entry(scored: Scored) -> dict[str, Any]:
    return {"token": spell(scored), "logprob": scored.logprob, "bytes": list(scored.data)}
