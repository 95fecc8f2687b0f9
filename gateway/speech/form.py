"""The fields of a transcription or a translation."""

from collections.abc import Mapping
from typing import Annotated, Literal, Self, TypedDict

import msgspec
from msgspec import Meta

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.route import MULTIPART, Fields
from greenroom.gateway.order import Order, TokenCount
from greenroom.messages.media import Medium
from greenroom.messages.prompts import Settings
from greenroom.messages.speech import Speech, SpeechTask

Format = Literal["json", "text", "verbose_json", "srt", "vtt"]

_OF_AN_ORDER = {"model", "stream", "seed", "cache_salt", "priority", "timeout"}
_OF_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "frequency_penalty", "presence_penalty"}
# OpenAI's, vLLM's, and those of ours that are for text.
_REFUSED = {
    *("chunking_strategy", "keywords", "known_speaker_names", "known_speaker_references"),
    *("hotwords", "length_penalty", "n", "to_language", "use_beam_search"),
    *(set(Order.__struct_fields__) - _OF_AN_ORDER - _OF_SAMPLING),
}
_CHANGES_NOTHING = {("n", "1"), ("use_beam_search", "false"), ("length_penalty", "1"), ("length_penalty", "1.0")}


class Form(Order, kw_only=True):
    task: SpeechTask
    file: str = ""  # Its digest, once it is stored.
    language: str = ""
    languages: tuple[str, ...] = ()
    prompt: str = ""
    response_format: Format = "json"
    timestamp_granularities: tuple[Literal["word", "segment"], ...] = ()
    include: tuple[Literal["logprobs"], ...] = ()
    max_completion_tokens: TokenCount | None = None  # For each window.

    @classmethod
    def read(cls, fields: Mapping[str, str | list[str]], task: SpeechTask) -> Self:
        for name, value in fields.items():
            stem = name.partition("[")[0]
            if stem in _REFUSED and (name, str(value).lower()) not in _CHANGES_NOTHING:
                raise ApiError.unsupported(f"`{stem}`", stem)
        lists = ("languages", "timestamp_granularities", "include")
        given = {name: [x] if name in lists and isinstance(x, str) else x for name, x in fields.items()}
        try:
            form = msgspec.convert({**given, "task": task}, cls, strict=False)  # Numbers come as text.
            msgspec.msgpack.encode(form)  # As it must be for the actors.
        except OverflowError as error:
            raise ApiError("The form has an integer that doesn't fit in 64 bits.") from error
        except msgspec.ValidationError as error:
            raise ApiError.invalid(error) from error
        form._check()
        return form

    def speech(self, audio: Medium) -> Speech:
        languages = (self.language,) if self.language else self.languages
        timestamps = self.response_format not in ("json", "text")
        return Speech(audio, self.task, 0, languages, self.prompt, timestamps)

    def settings(self) -> Settings:
        return self.shared_settings(
            temperature=self.temperature or 0.0,
            max_tokens=self.max_completion_tokens,
            fit_max_tokens=True,
            top_logprobs=0 if self.include or self.response_format == "verbose_json" else None,
        )

    def _check(self) -> None:
        if "word" in self.timestamp_granularities:
            raise ApiError.unsupported("`timestamp_granularities` of `word`", "timestamp_granularities")
        if self.timestamp_granularities and self.response_format != "verbose_json":
            reason = "`timestamp_granularities` needs a `response_format` of `verbose_json`."
            raise ApiError(reason, "timestamp_granularities")
        if self.include and self.response_format != "json":
            raise ApiError("`include` needs a `response_format` of `json`.", "include")
        if self.stream and self.response_format not in ("json", "text"):
            raise ApiError("`stream` needs a `response_format` of `json` or `text`.", "stream")
        if self.language and self.languages:
            raise ApiError("Give `language` or `languages`, not both.", "languages")


class _Upload(TypedDict):
    file: Annotated[str, Meta(extra_json_schema={"format": "binary", "contentMediaType": "application/octet-stream"})]


FIELDS = Fields([Form, _Upload], hidden={"task", *_REFUSED}, media_type=MULTIPART)
