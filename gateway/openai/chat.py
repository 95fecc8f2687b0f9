"""`/v1/chat/completions`."""

from collections.abc import Sequence
from typing import Any, Self

from greenroom.gateway.blocks import ToolCall, by_kind
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import validate
from greenroom.gateway.logprobs import with_alternatives
from greenroom.gateway.openai.caching import CacheOptions, Retention
from greenroom.gateway.openai.conversation import Conversation
from greenroom.gateway.openai.generation import Choice, Generation
from greenroom.gateway.order import TokenCount, TopLogprobs
from greenroom.messages.prompts import Prompt, Settings
from greenroom.messages.requests import Delta


class ChatCompletion(Generation, kw_only=True):
    id_prefix = "chatcmpl"
    object_name = "chat.completion"
    chunk_name = "chat.completion.chunk"
    lifted = ("prompt_token_ids", "prompt_logprobs")

    conversation: Conversation
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    include_reasoning: bool = True
    prompt_cache_retention: Retention | None = None
    prompt_cache_options: CacheOptions = CacheOptions()

    @classmethod
    def read(cls, document: dict[str, Any]) -> Self:
        return validate({**document, "conversation": validate(document, Conversation)}, cls)

    def prompts(self) -> list[Prompt]:
        return [self.conversation.chat()]

    def settings(self) -> Settings:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("`top_logprobs` needs `logprobs` to be true.", "top_logprobs")
        return self.shared_settings(
            self.response_format.constraint(),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            top_logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
            retention_s=self.prompt_cache_options.retention_s(self.prompt_cache_retention),
        )

    def writer(self, choice: Choice) -> "ChatWriter":
        return ChatWriter(self, choice)


class ChatWriter:
    def __init__(self, body: ChatCompletion, choice: Choice) -> None:
        self._body = body
        self._choice = choice
        self._calls_field = "function_call" if body.conversation.functions else "tool_calls"
        self._called = False
        last = body.conversation.messages[-1].turn()
        self._echoed = "\n".join(last.texts) if body.echo and last.role == "assistant" else ""

    def opening(self) -> dict[str, Any]:
        return {"delta": {"role": "assistant", "content": self._echoed}, "logprobs": None}

    def piece(self, delta: Delta) -> dict[str, Any] | None:
        said = self._said([delta], streamed=True)
        if not (said or delta.scoring or delta.finish_reason or delta.prompt_scorings or self._body.return_token_ids):
            return None
        return {"delta": said or {"content": ""}, **self._beside([delta])}

    def whole(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        said = self._said(deltas, streamed=False)
        content = self._echoed + said.get("content", "") or (None if self._called else "")
        return {"message": {"role": "assistant", **said, "content": content, "refusal": None}, **self._beside(deltas)}

    def _said(self, deltas: Sequence[Delta], *, streamed: bool) -> dict[str, Any]:
        text, thought, calls = by_kind(deltas)
        said: dict[str, Any] = {"content": text} if text else {}
        if thought and self._body.include_reasoning:
            said["reasoning"] = said["reasoning_content"] = thought
        if calls and self._calls_field == "function_call":
            said["function_call"] = self._call(calls[-1])["function"]
        elif calls:
            said["tool_calls"] = [({"index": call.number} if streamed else {}) | self._call(call) for call in calls]
        self._called |= bool(calls)
        return said

    def _call(self, call: ToolCall) -> dict[str, Any]:
        if call.name is None:
            return {"function": {"arguments": call.arguments}}
        call_id = self._choice.ticket.derive_id("call", self._choice.number, call.number)
        return {"id": call_id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _beside(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        content = [with_alternatives(delta.scoring, self._body.spell) for delta in deltas if delta.scoring]
        reason = deltas[-1].finish_reason
        return {
            "logprobs": {"content": content, "refusal": None} if content else None,
            "finish_reason": self._calls_field if self._called and reason == "stop" else reason,
        }
