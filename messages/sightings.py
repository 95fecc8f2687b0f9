"""With tracing on, the shells tell the gateway where each request is. No core sends or receives these."""

from typing import Literal

from greenroom.messages.base import Message
from greenroom.messages.cast import Actor

Stage = Literal["queue", "prefill", "decode", "unseated", "detokenizer"]
ACTORS: dict[Stage, Actor] = {
    "queue": Actor.SCHEDULER,
    "prefill": Actor.EXECUTOR,
    "decode": Actor.EXECUTOR,
    "unseated": Actor.SCHEDULER,  # It has ended, or been preempted.
    "detokenizer": Actor.DETOKENIZER,
}


class Sighting(Message, frozen=True):
    """Scheduler's shell to detokenizer's, to gateway's: a request has entered a stage.

    It takes the way of the tokens, and so arrives before any that follow it.
    """

    id: str
    stage: Stage
    time_ns: int
    epoch: int = 0  # Of the actor whose stage it is.
    tokens: int = 0  # For a prefill, how many the sequence has, and how many of those need no computing.
    cached_tokens: int = 0
