"""What drafts add to a step's time, as a share of the same step without them.

It is learned from the ratio of each step's time to the one before, so neither the length of the contexts nor a machine
whose speed drifts has any bearing on it. Only arithmetic that rounds the same everywhere is used, so a journal replays.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from math import fsum, sqrt
from statistics import median
from typing import Self

import msgspec

from greenroom.messages.backstage import Lap
from greenroom.messages.speculation import MAX_DRAFT_TOKENS

_KNOTS = (0, 1, 3, 7, 15, MAX_DRAFT_TOKENS)  # Drafted tokens for each stream. Between two, each has one price.

# What is assumed until it has been measured. A step of so many rows takes as long to compute as to read the weights.
_BALANCED_ROWS = {False: 12, True: 128}  # By whether the device works while the host does.
_HOPE = 0.75  # A price has to be paid to be measured, so it is assumed to be a little lower than is likely.
_STALL = 0.2
_PASS = 0.1

_NOISE = 0.15  # Of the ratio of two steps' times.
_DRIFT = 0.3  # How far a price may move on the word of one pair of steps, as a share of it.
_LOW_PRICE = 0.1  # A lower one moves as far as this would, or it would take too long to rise.
_LEAST_PRICE = 0.002
_FORGETTING = 0.01  # A price that is wrongly high would otherwise never be paid, and so never measured again.


class Costs(msgspec.Struct):
    """For one size of batch."""

    assumed: list[float]
    prices: list[float]  # Of a token for each stream, from each knot on. The last is of a stall.
    a_pass: float | None = None  # Of the drafter, once it has been measured.

    @classmethod
    def assume(cls, streams: int, overlaps: bool) -> Self:
        prices = _assumed_prices(streams, overlaps)
        return cls(list(prices), list(prices))

    @property
    def stall(self) -> float:
        """Of waiting for one step's picks before the next is launched."""
        return self.prices[-1]

    @property
    def least_price(self) -> float:
        return min(self.prices[:-1])

    def passes(self, count: int, serial: bool) -> float:
        return count * (_PASS * serial if self.a_pass is None else self.a_pass)

    def verifying(self, each_tokens: float) -> float:
        cost = 0.0
        for (low, high), price in zip(pairwise(_KNOTS), self.prices, strict=False):
            if each_tokens <= high:
                return cost + price * (each_tokens - low)
            cost += price * (high - low)
        return cost + self.prices[-2] * (each_tokens - _KNOTS[-1])

    def learn(self, laps: Sequence[Lap]) -> None:
        self.prices = [price + _FORGETTING * (assumed - price) for price, assumed in self._beside(self.assumed)]
        for earlier, later in pairwise(laps):
            if earlier.streams == later.streams:
                self._compare(earlier, later)
        shares = [lap.drafting_us * self._cost(_amounts(lap)) / lap.rest_us / lap.passes for lap in laps if lap.passes]
        if shares:
            self.a_pass = median(shares) if self.a_pass is None else (3 * self.a_pass + median(shares)) / 4

    def _compare(self, earlier: Lap, later: Lap) -> None:
        """One step of a Kalman filter whose uncertainty never shrinks."""
        before, after = _amounts(earlier), _amounts(later)
        if before == after:
            return
        cost_before, cost_after = self._cost(before), self._cost(after)
        seen, expected = later.rest_us * cost_before, earlier.rest_us * cost_after
        error = max(-2 * _NOISE, min(2 * (seen - expected) / (seen + expected), 2 * _NOISE))
        slopes = [new / cost_after - old / cost_before for old, new in zip(before, after, strict=True)]
        spreads = [_DRIFT * max(price, assumed, _LOW_PRICE) for price, assumed in self._beside(self.assumed)]
        moves = [slope * spread for slope, spread in zip(slopes, spreads, strict=True)]
        gain = error / (fsum(move * move for move in moves) + _NOISE * _NOISE)
        changes = [gain * move * spread for move, spread in zip(moves, spreads, strict=True)]
        self.prices = [max(price + change, _LEAST_PRICE) for price, change in self._beside(changes)]

    def _cost(self, amounts: Sequence[float]) -> float:
        return 1 + fsum(price * amount for price, amount in self._beside(amounts))

    def _beside(self, values: Sequence[float]) -> Iterator[tuple[float, float]]:
        return zip(self.prices, values, strict=True)


@cache
def _assumed_prices(streams: int, overlaps: bool) -> tuple[float, ...]:
    def time(drafted: int) -> float:
        rows = streams * (1 + drafted) / _BALANCED_ROWS[overlaps]
        return sqrt(1 + rows * rows)

    prices = [_HOPE * (time(high) - time(low)) / (high - low) / time(0) for low, high in pairwise(_KNOTS)]
    return tuple(max(price, _LEAST_PRICE) for price in (*prices, _STALL))


def _amounts(lap: Lap) -> list[float]:
    """How much it had of each thing that has a price."""
    each_tokens = lap.drafted / lap.streams
    return [*(max(0, min(each_tokens, high) - low) for low, high in pairwise(_KNOTS)), lap.stalled]
