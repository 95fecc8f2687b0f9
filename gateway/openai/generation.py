"""The fields that chat and completions share."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import msgspec

from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import validate
from greenroom.gateway.http.resume import Ticket
from greenroom.gateway.logprobs import spell
from greenroom.gateway.order import Choices, Order, TopLogprobs
from greenroom.messages.prompts import Prompt, Settings
from greenroom.messages.requests import Delta, Spelling
from greenroom.messages.structure import Constraint

# Fields that would change the answer but aren't built, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "use_beam_search": (False,),
    "best_of": (1,),
    "suffix": ("",),
    "chat_template": (),
    "documents": ([],),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "guided_whitespace_pattern": (),
    "truncation_side": ("left",),
}


class Choice(NamedTuple):
    number: int
    ticket: Ticket
    spelling: Spelling | None


class ChoiceWriter(Protocol):
    """Gives the fields of one `choices` entry that differ between the endpoints."""

    def opening(self) -> dict[str, Any] | None: ...

    def piece(self, delta: Delta) -> dict[str, Any] | None:
        """None if the delta has nothing to show."""

    def whole(self, deltas: Sequence[Delta]) -> dict[str, Any]: ...


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class JsonSchema(msgspec.Struct):
    schema: dict[str, Any] | bool | None = None


class ResponseFormat(msgspec.Struct, omit_defaults=True):
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: JsonSchema | None = None
    format: Any = None
    structures: Any = None
    triggers: Any = None

    def constraint(self) -> Constraint | None:
        match self.type:
            case "json_schema":
                if self.json_schema is None or self.json_schema.schema is None:
                    raise ApiError("`response_format` needs a `json_schema` with a `schema`.", "response_format")
                return Constraint("json", self.json_schema.schema)
            case "json_object":
                return Constraint("json_object")
            case "structural_tag":
                return Constraint("structural_tag", msgspec.to_builtins(self))
        return None


class Generation(Order, kw_only=True):
    id_prefix: ClassVar[str]
    object_name: ClassVar[str]
    chunk_name: ClassVar[str]
    lifted: ClassVar[tuple[str, ...]] = ()  # Fields of the first choice that vLLM's clients look for beside `choices`.

    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Choices = 1
    response_format: ResponseFormat = msgspec.field(default_factory=lambda: ResponseFormat("text"))
    echo: bool = False
    prompt_logprobs: TopLogprobs | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @classmethod
    def read(cls, document: dict[str, Any]) -> Self:
        return validate(document, cls)

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def settings(self) -> Settings:
        raise NotImplementedError

    def writer(self, choice: Choice) -> ChoiceWriter:
        raise NotImplementedError

    @property
    def generates(self) -> bool:
        return True

    def spell(self, token: int, data: bytes) -> str:
        return f"token_id:{token}" if self.return_tokens_as_token_ids else spell(data)


def refuse_unsupported(document: dict[str, Any]) -> None:
    for name, harmless in _UNSUPPORTED.items():
        if document.get(name) is not None and document[name] not in harmless:
            raise ApiError.unsupported(f"`{name}`", name)
