"""Tokens and their logprobs, as every protocol and the Python API show them."""

from collections.abc import Callable
from typing import TypedDict

from greenroom.messages.requests import Scored, Scoring


class Logprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprobs(Logprob):
    top_logprobs: list[Logprob]


class RankedLogprob(TypedDict):
    logprob: float
    rank: int
    decoded_token: str


def spell(data: bytes) -> str:
    """A token that is only part of a character is written as OpenAI writes it, so that no two look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def logprob_of(scored: Scored, token: str) -> Logprob:
    return {"token": token, "logprob": scored.logprob, "bytes": list(scored.data)}


def with_alternatives(
    scoring: Scoring, name: Callable[[int, bytes], str] = lambda token, data: spell(data)
) -> TokenLogprobs:
    """OpenAI's form."""
    chosen, *top = (logprob_of(scored, name(scored.token, scored.data)) for scored in (scoring.chosen, *scoring.top))
    return {**chosen, "top_logprobs": top}


def by_token_id(scoring: Scoring, most_top: int | None = None) -> dict[int, RankedLogprob]:
    """vLLM's form. The token that stands at the position comes first."""
    return {
        scored.token: {"logprob": scored.logprob, "rank": rank, "decoded_token": spell(scored.data)}
        for rank, scored in scoring.ranked(most_top)
    }
