"""How a token is chosen, and what is reported about it."""

from array import array
from collections.abc import Mapping

from greenroom.messages.base import Value

MAX_TOP_LOGPROBS = 20


class Sampling(Value, frozen=True):
    """With the logits and the position, this decides the next token."""

    seed: int = 0  # Any signed 64-bit integer.
    choice: int = 0
    temperature: float = 1.0  # 0 is greedy.
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    top_logprobs: int | None = None  # None reports no logprobs; 0 reports the chosen token's alone.
    repetition_penalty: float = 1.0  # Divides the positive logits of tokens seen so far, and multiplies the negative.
    frequency_penalty: float = 0.0  # Taken from a token's logit for each time that it is in the output.
    presence_penalty: float = 0.0  # Taken once from the logit of each token in the output.
    logit_bias: bytes = b""  # From `pack_biases`.


def pack_biases(biases: Mapping[int, float]) -> bytes:
    """Doubles: the token ids, and then what is added to each one's logit. Every step hands them to the kernels so."""
    return array("d", [*biases, *biases.values()]).tobytes()


class Logprobs(Value, frozen=True):
    """The model's own log-probabilities, before temperature or any filter."""

    chosen: float
    top: tuple[tuple[int, float], ...] = ()  # (token id, logprob), likeliest first, ties to the lower id.
    rank: int = 0  # 1 + the number of tokens likelier than the chosen one.
