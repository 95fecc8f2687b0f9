"""The request fields that every protocol shares, with their limits. A protocol's body is a subclass of `Order`."""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from greenroom.gateway.errors import ApiError
from greenroom.messages.prompts import Settings
from greenroom.messages.sampling import MAX_TOP_LOGPROBS
from greenroom.messages.structure import Constraint

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_BAD_WORDS = 1024
MAX_LISTED_IDS = 1 << 18  # As many as a large vocabulary has.

Choices = Annotated[int, Meta(ge=1, le=MAX_CHOICES)]
TokenCount = Annotated[int, Meta(ge=1)]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
StopStrings = Annotated[tuple[StopString, ...], Meta(max_length=MAX_STOPS)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Truncation = Annotated[int, Meta(ge=-1)]
Salt = Annotated[str, Meta(max_length=1024)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Int64 = Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]

_TOKEN_IDS = {"type": "array", "items": {"type": "integer"}}
# One prompt's ids, or many prompts. Whoever reads it checks the items, so as to give a clearer error.
PromptList = Annotated[
    list[Any], Meta(extra_json_schema={"anyOf": [_TOKEN_IDS, {"items": {"anyOf": [{"type": "string"}, _TOKEN_IDS]}}]})
]
LogitBias = Annotated[
    dict[Int64, float], Meta(max_length=MAX_LISTED_IDS, extra_json_schema={"propertyNames": {"pattern": "^[0-9]+$"}})
]


def refuse_given(document: dict[str, Any], unsupported: Iterable[str]) -> None:
    """An unknown field is ignored, but not one of these, which would change the answer."""
    for name in filter(document.get, unsupported):
        raise ApiError.unsupported(f"`{name}`", name)


def is_one_prompt(given: str | list[Any]) -> bool:
    return isinstance(given, str) or not given or isinstance(given[0], int)


def checked_truncation(tokens: int | None) -> int | None:
    if tokens == 0:
        raise ApiError("`truncate_prompt_tokens` must be positive, or -1.", "truncate_prompt_tokens")
    return tokens


class StructuredOutputs(msgspec.Struct):
    json: dict[str, Any] | str | bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: dict[str, Any] | str | None = None
    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: bool | None = None

    def constraint(self) -> Constraint:
        for name in ("whitespace_pattern", "disable_any_whitespace", "disable_additional_properties"):
            if getattr(self, name):
                raise ApiError.unsupported(f"`structured_outputs.{name}`", "structured_outputs")
        given = _given(self.json, self.regex, self.choice, self.grammar)
        given += [Constraint("json_object")] if self.json_object else []
        given += [] if self.structural_tag is None else [Constraint("structural_tag", self.structural_tag)]
        if len(given) != 1:
            kinds = "json, regex, choice, grammar, json_object and structural_tag"
            raise ApiError(f"`structured_outputs` takes exactly one of {kinds}.", "structured_outputs")
        return given[0]


class Order(msgspec.Struct, kw_only=True):
    model: str = ""
    stream: bool = False
    seed: Int64 | None = None
    temperature: Annotated[float, Meta(ge=0, le=1e6)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=1e6)] | None = None
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    logit_bias: LogitBias = {}
    allowed_token_ids: Annotated[tuple[int, ...], Meta(min_length=1, max_length=MAX_LISTED_IDS)] | None = None
    bad_words: Annotated[
        tuple[Annotated[str, Meta(pattern=r"\S", max_length=256)], ...], Meta(max_length=MAX_BAD_WORDS)
    ] = ()
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    stop: StopString | StopStrings = ()
    stop_token_ids: Annotated[tuple[int, ...], Meta(max_length=1024)] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: Truncation | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | bool | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    cache_salt: Salt = ""
    priority: Int64 = 0
    timeout: Seconds | None = None

    def shared_settings(self, constraint: Constraint | None = None, stop: tuple[str, ...] = (), **own: Any) -> Settings:
        """The arguments are what the protocol has read from fields of its own. `own` are fields of `Settings`."""
        constraints = _given(self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar)
        constraints += [self.structured_outputs.constraint()] if self.structured_outputs else []
        constraints += [constraint] if constraint else []
        if len(constraints) > 1:
            raise ApiError("A request may have only one constraint on its output.", "structured_outputs")
        shared = Settings(
            min_tokens=self.min_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias=tuple((token, min(max(bias, -100.0), 100.0)) for token, bias in self.logit_bias.items()),
            allowed_token_ids=self.allowed_token_ids,
            bad_words=self.bad_words,
            constraint=constraints[0] if constraints else None,
            stop=tuple(filter(None, (*stop, *([self.stop] if isinstance(self.stop, str) else self.stop)))),
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            truncate_prompt_tokens=checked_truncation(self.truncate_prompt_tokens),
            cache_salt=self.cache_salt,
            priority=self.priority,
        )
        return msgspec.structs.replace(shared, **own)


def _given(json: object, regex: object, choice: object, grammar: object) -> list[Constraint]:
    all_kinds = (
        Constraint("json", json),
        Constraint("regex", regex),
        Constraint("choice", choice),
        Constraint("grammar", grammar),
    )
    return [constraint for constraint in all_kinds if constraint.spec is not None]
