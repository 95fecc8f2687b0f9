"""What the executor knows of one sequence."""

import msgspec

from greenroom.kernels.step import NO_ADAPTER, NO_SEAT, PICKED
from greenroom.messages.steps import Terms


class Lane(msgspec.Struct):
    tokens: list[int]  # The last `awaited` of them are PICKED.
    computed: int  # Tokens whose KV is written, once the steps launched are done.
    tables: list[list[int]]
    terms: Terms
    seat: int = NO_SEAT
    seated: bool = False  # The device has its tables and its last pick.
    awaited: int = 0
    backstage_masks: int = 0  # How many of its next masks are made off the step's thread.
    ticket: int = 0  # Set while one is.
    paused: bool = False

    @property
    def adapter(self) -> int:
        return NO_ADAPTER if self.terms.adapter is None else self.terms.adapter

    def await_token(self) -> None:
        self.tokens.append(PICKED)
        self.awaited += 1

    def take_token(self, token: int) -> None:
        self.tokens[-self.awaited] = token
        self.awaited -= 1
