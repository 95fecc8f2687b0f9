"""The fields that every request to pool shares, over HTTP and on an Engine."""

from array import array
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta

from greenroom.gateway.errors import ApiError
from greenroom.gateway.order import Int64, Salt, TokenCount, Truncation, checked_truncation
from greenroom.messages.pooling import Passage, param_of
from greenroom.messages.prompts import Settings

Input = str | tuple[int | str, ...]  # A text, token ids, or a pair of texts.


class PoolingOrder(msgspec.Struct, kw_only=True):
    model: str = ""
    truncate_prompt_tokens: Truncation | None = None
    truncation_side: Literal["left", "right"] | None = None
    max_tokens_per_doc: TokenCount | None = None
    add_special_tokens: bool = True
    prompt_name: Annotated[str, Meta(max_length=256)] | None = None
    dimensions: TokenCount | None = None
    use_activation: bool | None = None
    normalize: bool | None = None  # vLLM's older names for it, for an embedding and for scores.
    activation: bool | None = None
    cache_salt: Salt = ""
    priority: Int64 = 0

    def settings(self) -> Settings:
        kept_tokens = checked_truncation(self.truncate_prompt_tokens)
        return Settings(truncate_prompt_tokens=kept_tokens, cache_salt=self.cache_salt, priority=self.priority)

    def passage(self, field: str, text: str | tuple[int, ...], **own: Any) -> Passage:
        """`own` are fields of `Passage`."""
        stated = (self.use_activation, self.normalize, self.activation)
        shared = Passage(
            text,
            field=field,
            add_special_tokens=self.add_special_tokens,
            prompt_name=self.prompt_name,
            truncation_side=self.truncation_side,
            most_document_tokens=self.max_tokens_per_doc,
            dimensions=self.dimensions,
            activates=next((value for value in stated if value is not None), None),
        )
        return msgspec.structs.replace(shared, **own)

    def read(self, field: str, given: Input, *, takes_pairs: bool) -> Passage:
        """One input to embed or classify."""
        param = param_of(field)
        if not given:
            raise ApiError(f"`{field}` is empty.", param)
        kinds = {str} if isinstance(given, str) else set(map(type, given))
        if isinstance(given, str) or kinds == {int}:
            return self.passage(field, cast(str | tuple[int, ...], given))
        if takes_pairs and kinds == {str} and len(given) == 2:
            return self.passage(field, str(given[0]), pair=given[1])
        forms = "a text, a list of token ids or a pair of texts" if takes_pairs else "a text or a list of token ids"
        raise ApiError(f"`{field}` must be {forms}.", param)


def floats(vector: bytes) -> list[float]:
    return array("f", vector).tolist()
