"""The fields that chat and completions share."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Protocol

import msgspec
from msgspec import Meta

from greenroom.gateway.errors import ApiError
from greenroom.messages.requests import Delta, Prompt, Scored, Settings
from greenroom.messages.sampling import MAX_TOP_LOGPROBS

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024

TokenCount = Annotated[int, Meta(ge=1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]

# Fields that would change the answer but aren't built, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "min_tokens": (0,),
    "prompt_logprobs": (),
    "truncate_prompt_tokens": (),
    "priority": (0,),
    "use_beam_search": (False,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "chat_template": (),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
}


class ChoiceWriter(Protocol):
    """Gives the fields of a `choices` entry that differ between the endpoints."""

    def opening(self) -> dict[str, Any] | None: ...

    def piece(self, delta: Delta) -> dict[str, Any]: ...

    def whole(self, deltas: Sequence[Delta]) -> dict[str, Any]: ...


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Generation(msgspec.Struct, kw_only=True):
    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_name: ClassVar[str]

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    seed: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    stop: StopString | Annotated[tuple[StopString, ...], Meta(max_length=MAX_STOPS)] = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=1024)] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def settings(self) -> Settings:
        raise NotImplementedError

    def writer(self) -> ChoiceWriter:
        raise NotImplementedError

    def _settings(self, max_tokens: int | None, top_logprobs: int | None) -> Settings:
        return Settings(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            top_logprobs=top_logprobs,
            stop=tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop)),
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            cache_salt=self.cache_salt,
        )


def refuse_unsupported(document: dict[str, Any]) -> None:
    for name, harmless in _UNSUPPORTED.items():
        if document.get(name) is not None and document[name] not in harmless:
            raise ApiError(f"`{name}` is not supported.", name, code="unsupported_parameter")


def spell(scored: Scored) -> str:
    """A token that is only part of a character is written as OpenAI writes it, so that no two look alike."""
    try:
        return scored.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in scored.data)
