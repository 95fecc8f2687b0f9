"""`--speculative-config`. It takes vLLM's JSON, and refuses by name what can't be honoured."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from greenroom.messages.base import UNREADABLE, Value
from greenroom.messages.model import Quantization

Method = Literal["none", "ngram", "draft_model", "eagle3", "mtp"]
MAX_DRAFT_TOKENS = 32
MAX_LOOKUP_TOKENS = 64

_USUAL_DRAFT_TOKENS: dict[Method, int] = {"none": 0, "ngram": 15, "draft_model": 7, "eagle3": 5, "mtp": 3}
_ALIASES = {"[ngram]": "ngram", "ngram_gpu": "ngram"}
_FIELDS: dict[Method, tuple[str, ...]] = {
    "none": (),
    "ngram": ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("num_speculative_tokens", "model", "revision", "quantization"),
    "eagle3": ("num_speculative_tokens", "model", "revision", "quantization"),
    "mtp": ("num_speculative_tokens",),
}
# vLLM's other fields, at the one value that says what happens here anyway.
_AS_IT_IS = {
    "draft_tensor_parallel_size": 1,
    "enforce_eager": False,
    "parallel_drafting": False,
    "rejection_sample_method": "standard",
}


class Speculation(Value, frozen=True):
    """How tokens are drafted. It never changes an answer, so it is no part of the fingerprint."""

    method: Method = "ngram"
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=MAX_DRAFT_TOKENS)] | None = None
    model: Annotated[str, Meta(min_length=1)] | None = None  # The draft model's or the head's name or folder.
    revision: str | None = None
    quantization: Quantization | None = None
    prompt_lookup_min: Annotated[int, Meta(ge=1, le=MAX_LOOKUP_TOKENS)] | None = None
    prompt_lookup_max: Annotated[int, Meta(ge=1, le=MAX_LOOKUP_TOKENS)] | None = None

    @property
    def most_tokens(self) -> int:
        """The longest draft."""
        return self.num_speculative_tokens or _USUAL_DRAFT_TOKENS[self.method]


def parse_speculation(config: str | Mapping[str, Any]) -> Speculation:
    """Raises a `ValueError` that names the cause."""
    try:
        fields = msgspec.json.decode(config) if isinstance(config, str) else config
    except UNREADABLE as error:
        raise ValueError(f"it isn't JSON: {error}") from None
    if not isinstance(fields, Mapping):
        raise ValueError('it must be a JSON object, such as {"method": "ngram"}')
    given = {name: value for name, value in fields.items() if value is not None and value != _AS_IT_IS.get(name)}
    method = _method(given.pop("method", None), given.get("model"))
    if method == "ngram" and _unaliased(given.get("model")) == "ngram":
        del given["model"]
    for name in given:
        if name not in _FIELDS[method]:
            takes = ", ".join(_FIELDS[method]) or "no other field"
            raise ValueError(f"the field {name!r} isn't supported: the method {method!r} takes {takes}")
    if "model" in _FIELDS[method] and "model" not in given:
        raise ValueError(f"the method {method!r} needs a 'model'")
    try:
        speculation = msgspec.convert({**given, "method": method}, Speculation)
    except msgspec.ValidationError as error:
        problem, _, field = str(error).replace("`", "").partition(" - at $.")
        raise ValueError(f"{field}: {problem}") from None
    least, most = speculation.prompt_lookup_min, speculation.prompt_lookup_max
    if least and most and least > most:
        raise ValueError(f"prompt_lookup_min is {least}, which is more than prompt_lookup_max, {most}")
    return speculation


def _method(name: object, model: object) -> Method:
    """As in vLLM, a model's name can stand for the method."""
    if name is None:
        if not isinstance(model, str) or _unaliased(model) == "ngram":
            return "ngram"
        name = "eagle3" if "eagle3" in model.lower() else "eagle" if "eagle-" in model.lower() else "draft_model"
    methods: tuple[Method, ...] = get_args(Method)
    for method in methods:
        if method == _unaliased(name):
            return method
    raise ValueError(f"the method {name!r} isn't supported: choose one of {', '.join(methods)}")


def _unaliased(name: object) -> object:
    if not isinstance(name, str):
        return name
    return "mtp" if name.endswith("_mtp") else _ALIASES.get(name, name)
