"""How to generate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from greenroom.gateway.engine import documents
from greenroom.gateway.engine.errors import refusing
from greenroom.gateway.errors import ApiError
from greenroom.gateway.order import Choices, Order, StructuredOutputs, TokenCount, TopLogprobs
from greenroom.messages.prompts import Settings


@dataclass(kw_only=True, slots=True)
class SamplingParams:
    """Each field means what it does in an HTTP request. None stands for the model's default.

    A bad value raises InvalidRequestError.
    """

    model: str | None = None  # The name of one of the engine's `lora_modules`.
    n: int = 1
    max_tokens: int | None = None  # If the model has no default, None is as many as the context leaves.
    min_tokens: int = 0
    seed: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: Mapping[str, Any] | None = None  # Such as {"json": schema} or {"choice": ["yes", "no"]}.
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    cache_salt: str | None = None
    priority: int = 0

    def __post_init__(self) -> None:
        with refusing():
            EngineOrder.of(self).settings()


class EngineOrder(Order, kw_only=True):
    n: Choices = 1
    max_tokens: TokenCount | None = None
    logprobs: TopLogprobs | None = None
    prompt_logprobs: TopLogprobs | None = None

    @classmethod
    def of(cls, params: SamplingParams) -> "EngineOrder":
        order = documents.read({field.name: getattr(params, field.name) for field in fields(params)}, cls)
        for key in params.structured_outputs if isinstance(params.structured_outputs, Mapping) else ():
            if key not in StructuredOutputs.__struct_fields__:
                raise ApiError(f"`structured_outputs` has no key {key!r}.", "structured_outputs")
        return order

    def settings(self) -> Settings:
        return self.shared_settings(
            max_tokens=self.max_tokens, top_logprobs=self.logprobs, prompt_logprobs=self.prompt_logprobs
        )
