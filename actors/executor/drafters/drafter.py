"""The one interface that all drafters sit behind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from greenroom.actors.executor.lane import Bookmark
from greenroom.actors.executor.steering import Steering
from greenroom.kernels.step import Chunk
from greenroom.messages.steps import Terms

USUAL_CHANCE = 0.7  # Of a token whose drafter gives none.


class Draft(NamedTuple):
    tokens: Sequence[int] = ()
    # For each token, if the drafter can tell, how likely it is to be accepted once those before it are. A rough figure
    # will do, since the Pacer corrects it by what is accepted.
    chances: Sequence[float] = ()

    def all_chances(self) -> list[float]:
        return [*self.chances, *[USUAL_CHANCE] * (len(self.tokens) - len(self.chances))]

    def after_first(self) -> "Draft":
        """What would be left to verify, were the first token picked without its help."""
        chances = self.all_chances()
        return Draft(self.tokens[1:], [chances[0] * chance for chance in chances[1:2]] + chances[2:])


class Ask(NamedTuple):
    """One sequence that could use a draft. Only its bookmark may be changed."""

    id: str
    tokens: Sequence[int]  # The prompt and the output so far. The target has yet to compute the last of them.
    most_tokens: int  # At least 1. The tables have room for so many after `tokens`.
    tables: Sequence[Sequence[int]]  # For each cache group, an entry for each page of tokens.
    terms: Terms
    steering: Steering
    bookmark: Bookmark


class Computed(NamedTuple):
    """One chunk of a pass that the target has finished."""

    id: str
    chunk: Chunk  # As it was launched, drafts included.
    kept: int  # How many of its rows count. The others were drafts that the target turned down.
    tokens: Sequence[int]  # All that the sequence has now, what this pass picked included.


class Drafter(ABC):
    """Drafts should depend only on an `Ask` and the pages that it names, or a journal won't replay.

    A drafter is not part of a snapshot, and may first hear of a sequence at any length. Whatever it raises, short of a
    `DeviceError`, costs only that step's drafts.
    """

    # Whether it needs `follow`. Each pass is then waited for before the next is launched.
    follows = False
    # Whether each token of a draft takes a pass of some model. If not, it is asked for all that there is room for.
    serial = True

    @abstractmethod
    def propose(self, asks: Sequence[Ask]) -> Sequence[Draft]:
        """For each, the tokens that probably come next, if any."""

    def follow(self, computed: Sequence[Computed]) -> None:  # noqa: B027
        """Called with each pass's chunks, a prompt's too, in the order of their rows.

        The target has run nothing since, and the scheduler has yet to hear, so nobody else has these pages.
        """

    def forget(self, sequence_id: str) -> None:  # noqa: B027
        """It has left. If the id comes back, it may have other tokens and pages."""
