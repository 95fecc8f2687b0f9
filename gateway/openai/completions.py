"""`/v1/completions`."""

from collections.abc import Sequence
from typing import Any

import msgspec

from greenroom.gateway.errors import ApiError
from greenroom.gateway.openai.generation import Generation, TokenCount, TopLogprobs, spell
from greenroom.messages.requests import Delta, Prompt, Settings, Text, TokenIds


class Completion(Generation, kw_only=True):
    id_prefix = "cmpl"
    object_name = chunk_name = "text_completion"

    prompt: str | list[Any]
    max_tokens: TokenCount = 16  # OpenAI's default for this endpoint.
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True

    def prompts(self) -> list[Prompt]:
        one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        try:
            prompts = msgspec.convert([self.prompt] if one else self.prompt, list[str | tuple[int, ...]])
        except msgspec.ValidationError as error:
            raise ApiError("`prompt` must be a string, a list of token ids, or a list of those.", "prompt") from error
        return [Text(p, self.add_special_tokens) if isinstance(p, str) else TokenIds(p) for p in prompts]

    def settings(self) -> Settings:
        return self._settings(self.max_tokens, self.logprobs)

    def writer(self) -> "CompletionWriter":
        return CompletionWriter()


class CompletionWriter:
    def opening(self) -> None:
        return None

    def piece(self, delta: Delta) -> dict[str, Any]:
        return self.whole([delta])

    def whole(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        scored = [(delta.chosen, delta) for delta in deltas if delta.chosen]
        logprobs = scored and {
            "tokens": [spell(chosen) for chosen, _ in scored],
            "token_logprobs": [chosen.logprob for chosen, _ in scored],
            "top_logprobs": [{spell(s): s.logprob for s in (*delta.top, chosen)} for chosen, delta in scored],
            "text_offset": [delta.text_offset + delta.held for _, delta in scored],
        }
        return {"text": "".join(delta.text for delta in deltas), "logprobs": logprobs or None}
