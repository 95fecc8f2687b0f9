"""`/v1/completions`."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta

from greenroom.gateway.errors import ApiError
from greenroom.gateway.openai.generation import Choice, Generation
from greenroom.gateway.order import PromptList, TopLogprobs, is_one_prompt
from greenroom.messages.prompts import Prompt, Settings, Text, TokenIds
from greenroom.messages.requests import Delta, Scoring, Spelling


class Completion(Generation, kw_only=True):
    id_prefix = "cmpl"
    object_name = chunk_name = "text_completion"

    prompt: str | PromptList
    max_tokens: Annotated[int, Meta(ge=0)] = 16  # OpenAI's default for this endpoint.
    logprobs: TopLogprobs | None = None
    add_special_tokens: bool = True

    def prompts(self) -> list[Prompt]:
        given = [self.prompt] if is_one_prompt(self.prompt) else self.prompt
        try:
            prompts = msgspec.convert(given, list[str | tuple[int, ...]])
        except msgspec.ValidationError as error:
            raise ApiError("`prompt` must be a string, a list of token ids, or a list of those.", "prompt") from error
        return [Text(p, self.add_special_tokens) if isinstance(p, str) else TokenIds(p) for p in prompts]

    def settings(self) -> Settings:
        if not self.generates and not self.echo:
            raise ApiError("`max_tokens` must be at least 1, unless `echo` is true.", "max_tokens")
        wanted = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return self.shared_settings(
            self.response_format.constraint(),
            max_tokens=max(1, self.max_tokens),  # The prompt's logprobs come with the first token.
            top_logprobs=self.logprobs,
            prompt_logprobs=max((top for top in wanted if top is not None), default=None),
            spell_prompt=self.echo,
        )

    def writer(self, choice: Choice) -> "CompletionWriter":
        return CompletionWriter(self, choice.spelling or Spelling((), "", ()))

    @property
    def generates(self) -> bool:
        return self.max_tokens > 0


class _Row(NamedTuple):
    token: str
    offset: int
    scoring: Scoring | None


class CompletionWriter:
    def __init__(self, body: Completion, echoed: Spelling) -> None:
        self._body = body
        self._echoed = echoed

    def opening(self) -> None:
        return None

    def piece(self, delta: Delta) -> dict[str, Any] | None:
        fields = self.whole([delta])
        return fields if any(fields.values()) or delta.prompt_scorings or self._body.return_token_ids else None

    def whole(self, deltas: Sequence[Delta]) -> dict[str, Any]:
        opens, shown = deltas[0].index == 0, deltas if self._body.generates else ()
        text = (self._echoed.text if opens else "") + "".join(delta.text for delta in shown)
        fields = {"text": text, "logprobs": None, "finish_reason": deltas[-1].finish_reason if shown else "length"}
        if self._body.logprobs is None:
            return fields
        rows = [*(self._prompt_rows(deltas[0]) if opens else ()), *self._output_rows(shown)]
        logprobs = {
            "tokens": [row.token for row in rows],
            "token_logprobs": [row.scoring and row.scoring.chosen.logprob for row in rows],
            "top_logprobs": [row.scoring and self._top(row.scoring) for row in rows],
            "text_offset": [row.offset for row in rows],
        }
        return {**fields, "logprobs": logprobs}

    def _prompt_rows(self, first: Delta) -> Iterator[_Row]:
        echoed, decoder = self._echoed, codecs.getincrementaldecoder("utf-8")("replace")
        lengths = [len(decoder.decode(piece)) for piece in echoed.pieces]
        offset = min(0, len(echoed.text) - sum(lengths))  # A BOS or a space that the tokenizer added isn't in the text.
        for token, piece, length, scoring in zip(
            echoed.ids, echoed.pieces, lengths, (None, *first.prompt_scorings), strict=False
        ):
            yield _Row(self._body.spell(token, piece), max(0, offset), scoring)
            offset += length

    def _output_rows(self, deltas: Sequence[Delta]) -> Iterator[_Row]:
        for delta in deltas:
            if scoring := delta.scoring:
                offset = len(self._echoed.text) + delta.text_offset + delta.held
                yield _Row(self._body.spell(delta.token, scoring.chosen.data), offset, scoring)

    def _top(self, scoring: Scoring) -> dict[str, float]:
        entries = (*scoring.top[: self._body.logprobs], scoring.chosen)
        return {self._body.spell(entry.token, entry.data): entry.logprob for entry in entries}
