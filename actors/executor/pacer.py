"""How long each sequence's draft should be: whatever is expected to give the most tokens in a given time.

Costs and gains are in steps. A gain of 1 is a token for each stream, and a cost of 1 the time of a step with no draft.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

import msgspec

from greenroom.actors.executor.costs import Costs
from greenroom.actors.executor.drafters.drafter import USUAL_CHANCE, Draft
from greenroom.messages.backstage import Lap

_LEAST_CHANCE, _SUREST_CHANCE = 0.01, 0.99
_CAUTION = 0.95  # Gains count for less than costs, since both are guesses, and a near tie is best left alone.
# How fast a sequence's own record may change, and the one that each starts from.
_OWN_DRIFT, _USUAL_DRIFT = 0.005, 0.0005
_OWN_RATE, _USUAL_RATE = 0.05, 0.01
_MOST_DOUBT = 0.5
_MOST_TRUST = 256.0
_ALLOWANCE = 0.005  # What each step sets aside for drafting that isn't expected to pay, to find out whether it does.
_MOST_SAVINGS = 2.0
_SHORT_EVERY = 8  # A price shows only between unlike steps, so one in so many has its drafts a token short.


class Load(NamedTuple):
    """A step, before any draft."""

    streams: int  # That decode.
    prompt_tokens: int = 0
    serial: bool = False  # As the drafter is.
    overlaps: bool = False  # The device works while the host does.
    stalls: bool = False  # Drafts would cost that overlap, and nothing else does.


class Record(msgspec.Struct):
    trust: float = 1.0  # By how much the odds of a drafted token are better than its drafter says.
    doubt: float = _MOST_DOUBT  # The variance of its logarithm.
    usual_chance: float = USUAL_CHANCE  # As its drafter says.

    def correct(self, chance: float) -> float:
        return chance * self.trust / (chance * self.trust + 1 - chance)

    def reaches(self, chances: Iterable[float]) -> Iterator[float]:
        """The chance that each token is accepted, and so all before it."""
        reach = 1.0
        for chance in chances:
            yield (reach := reach * self.correct(chance))

    def learn(self, chances: Sequence[float], accepted: int, drift: float) -> None:
        """A Kalman filter on the logarithm of the trust. Tokens after the first wrong one say nothing."""
        for index, chance in enumerate(map(self.correct, chances[: accepted + 1])):
            self.doubt = min(self.doubt / (1 + self.doubt * chance * (1 - chance)) + drift, _MOST_DOUBT)
            move = self.doubt * ((index < accepted) - chance)
            self.trust *= 1 + move if move > 0 else 1 / (1 - move)  # For exp, which machines round differently.
            self.trust = max(1 / _MOST_TRUST, min(self.trust, _MOST_TRUST))

    def hear(self, chances: Sequence[float], rate: float) -> None:
        for chance in chances:
            self.usual_chance += rate * (chance - self.usual_chance)


class Pacer(msgspec.Struct):
    """Part of the executor's state, so it has no clock. A step goes through `allot`, `trim` and `observe`."""

    records: dict[str, Record] = {}
    usual: Record = msgspec.field(default_factory=Record)
    costs: dict[int, Costs] = {}  # By the number of bits in the number of streams.
    savings: float = 0.0  # What may be spent on drafting that isn't expected to pay.
    steps: int = 0
    trials: dict[str, list[float]] = {}  # The chances of the drafts that are under way.
    probes: dict[str, float] = {}  # Those that savings paid for, and what comes back if each is accepted.

    def allot(self, rooms: Mapping[str, int], load: Load) -> Mapping[str, int]:
        """How many tokens to ask the drafter for. `rooms` has the longest draft that each sequence can take."""
        self.savings = min(self.savings + _ALLOWANCE, _MOST_SAVINGS)
        if not load.serial:  # A lookup costs the same whatever it finds, so the question is only whether to look.
            if self.savings < 0:
                return {}
            self.savings -= self._costs(load).passes(1, load.serial)
            return rooms
        depths = self._depths(rooms, load)
        self.probes = {id_: 1 / load.streams for id_ in rooms if id_ not in depths} if self._can_probe(load) else {}
        if self.probes:
            self.savings -= self._probe_cost(load)
        return depths | dict.fromkeys(self.probes, 1)

    def trim(self, drafts: Mapping[str, Draft], load: Load) -> Mapping[str, int]:
        """How many tokens of each draft to verify."""
        chances = {id_: _chances(draft) for id_, draft in drafts.items()}
        lengths, profit = self._choose(chances, load)
        self.steps += 1
        if self.steps % _SHORT_EVERY == 0:
            lengths = {id_: length - 1 for id_, length in lengths.items() if length > 1}
        if load.serial:
            lengths |= {id_: 1 for id_ in self.probes if id_ in drafts}
            for id_, own in chances.items():
                self._own_record(id_).hear(own, _OWN_RATE)
                self.usual.hear(own, _USUAL_RATE)
        else:
            self.savings += profit
        self.trials |= chances
        return lengths

    def observe(self, sequence_id: str, judged: int, right: int) -> None:
        """So many tokens of a draft have been set beside the target's picks."""
        chances = self.trials.pop(sequence_id, [])[:judged]
        self._own_record(sequence_id).learn(chances, right, _OWN_DRIFT)
        self.usual.learn(chances, right, _USUAL_DRIFT)
        self.savings += self.probes.pop(sequence_id, 0.0) * min(right, 1)

    def would_allot(self, rooms: Mapping[str, int], load: Load) -> bool:
        """For a serial drafter. If not, the step counts as one in which it was allotted nothing."""
        if self._can_probe(load) or self._depths(rooms, load):
            return True
        self.savings += _ALLOWANCE
        return False

    def would_verify(self, drafts: Mapping[str, Draft], load: Load) -> bool:
        """For lookups that were made before the last token was known."""
        lengths, profit = self._choose({id_: _chances(draft) for id_, draft in drafts.items()}, load)
        self.savings += profit
        return bool(lengths)

    def time(self, laps: Sequence[Lap], overlaps: bool) -> None:
        for bits in sorted({lap.streams.bit_length() for lap in laps}):
            alike = [lap for lap in laps if lap.streams.bit_length() == bits]
            self.costs.setdefault(bits, Costs.assume(alike[0].streams, overlaps)).learn(alike)

    def forget(self, sequence_id: str) -> None:
        self.records.pop(sequence_id, None)
        self.trials.pop(sequence_id, None)
        self.probes.pop(sequence_id, None)

    def _depths(self, rooms: Mapping[str, int], load: Load) -> dict[str, int]:
        expected = {id_: repeat(self._record(id_).usual_chance, room) for id_, room in rooms.items()}
        return self._choose(expected, load, self._costs(load).passes(1, load.serial))[0]

    def _choose(
        self, chances: Mapping[str, Iterable[float]], load: Load, pass_cost: float = 0.0
    ) -> tuple[dict[str, int], float]:
        """The lengths that give the most tokens for their time, and the time that they should save.

        The whole batch's tokens are taken in the order of their chances, for as long as that is best.
        """
        costs, offers = self._costs(load), []
        least_worth = costs.least_price
        for id_, own in chances.items():
            for length, reach in enumerate(self._record(id_).reaches(own), 1):
                # A hit helps one stream and a miss slows them all, so a long shot is worth less in a crowd.
                worth = _CAUTION * reach * (reach + (1 - reach) / load.streams)
                if worth < least_worth:
                    break
                offers.append((-worth, length, id_))
        if not offers:
            return {}, 0.0
        offers.sort()
        # A prompt's tokens have used up the rows that come cheap.
        taken = load.prompt_tokens / load.streams
        base_cost = 1 + costs.stall * load.stalls - costs.verifying(taken)
        gain, longest, best_count, best_gain, best_cost = 1.0, 0, 0, 1.0, 1.0
        for count, (minus_worth, length, _) in enumerate(offers, 1):
            gain, longest = gain - minus_worth / load.streams, max(longest, length)
            cost = base_cost + pass_cost * longest + costs.verifying(taken + count / load.streams)
            if gain * best_cost > best_gain * cost:
                best_count, best_gain, best_cost = count, gain, cost
        return {id_: length for _, length, id_ in offers[:best_count]}, best_gain - best_cost

    def _can_probe(self, load: Load) -> bool:
        """Whether enough is saved to try a token for each sequence whose drafts have stopped."""
        return self.savings >= min(self._probe_cost(load), _MOST_SAVINGS)

    def _probe_cost(self, load: Load) -> float:
        costs = self._costs(load)
        return costs.passes(1, load.serial) + costs.verifying(1) + costs.stall * load.overlaps

    def _costs(self, load: Load) -> Costs:
        return self.costs.get(load.streams.bit_length()) or Costs.assume(load.streams, load.overlaps)

    def _record(self, sequence_id: str) -> Record:
        return self.records.get(sequence_id, self.usual)

    def _own_record(self, sequence_id: str) -> Record:
        if sequence_id not in self.records:
            self.records[sequence_id] = Record(self.usual.trust, usual_chance=self.usual.usual_chance)
        return self.records[sequence_id]


def _chances(draft: Draft) -> list[float]:
    return [min(chance, _SUREST_CHANCE) if chance > _LEAST_CHANCE else _LEAST_CHANCE for chance in draft.all_chances()]
