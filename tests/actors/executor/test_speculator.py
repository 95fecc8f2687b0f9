"""One executor, driven as the scheduler would, with a drafter that is given the answer."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from greenroom.actors.executor import Executor
from greenroom.actors.runtime.board import Board
from greenroom.kernels.device import DeviceError
from greenroom.messages.sampling import Sampling
from greenroom.messages.steps import Collect, Grammar, Join, Rules, Run, Step, Terms
from tests import toys
from tests.toy_drafters import Good
from tests.toy_gpu import ToyGpu

PLAN = toys.toy_plan(draft_tokens=6)
PROMPT = [1, 2, 3]
TERMS = Terms(Sampling(), len(PROMPT), limit=60)


class Bench:
    def __init__(self, terms=TERMS, guesses=None, *, overlaps=False, drafter=Good):
        plan, self.events, self.model = replace(PLAN, overlaps=overlaps), Counter(), toys.ToyModel(PLAN)
        drafter = None if guesses is None else drafter(random.Random(0), {"a": PROMPT + guesses}, [])
        device = ToyGpu(plan, self.model, self.events) if overlaps else self.model
        self.executor = Executor(plan, Board(), device, toys.ToyGuide, toys.fetch_toy_adapter, drafter)
        self.executor.handle(Join("a", tuple(PROMPT), 0, ((0, 1, 2, 3),), terms))
        lane = self.executor.state.lanes["a"]
        lane.ticket = lane.backstage_masks = 0  # There is no thread to make its first mask.
        self.samples, self.drafts, self.steps = [], [], 0
        self._run()

    @property
    def tokens(self):
        return [sample.token for sample in self.samples]

    def _run(self):
        planned, count = 0, len(PROMPT)
        while planned < TERMS.limit and self.executor.state.lanes:
            self.steps += 1
            planned, count = planned + count + self._tell(Step(self.steps, (Run("a", planned, count),))), 1
        self._tell(Collect())

    def _tell(self, message):
        before = len(self.drafts)
        for _, sampled, _ in self.executor.handle(message):
            self.samples += [*sampled.samples, *sampled.further]
            self.drafts += sampled.drafts
        return sum(accepted for _, accepted in self.drafts[before:])


STEERED = {
    "nothing": TERMS,
    "penalties": replace(TERMS, sampling=Sampling(frequency_penalty=1)),
    "bad words": replace(TERMS, rules=Rules(bad_words=((5,), *((token, token + 1) for token in range(1, 27))))),
    "min_tokens": replace(TERMS, stop_ids=tuple(range(20)), rules=Rules(min_tokens=17)),
    "allowed ids": replace(TERMS, rules=Rules(allowed_ids=(1, 2, 9))),
    "a grammar": replace(TERMS, stop_ids=(toys.EOS,), rules=Rules(Grammar("toy", (toys.EOS,)))),
    "a dead end": replace(TERMS, rules=Rules(Grammar("toy", (toys.EOS,)), bad_words=((toys.EOS,),))),
}


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("terms", STEERED.values(), ids=STEERED)
def test_right_drafts_are_all_accepted_and_give_the_same_samples_in_fewer_steps(terms, overlaps):
    plain = Bench(terms)
    drafted = Bench(terms, plain.tokens, overlaps=overlaps)
    assert drafted.samples == plain.samples
    assert drafted.steps < plain.steps / 2
    assert sum(length - accepted for length, accepted in drafted.drafts) == bool(plain.samples[-1].error)


def test_no_row_is_spent_on_a_token_that_the_rules_forbid_or_on_a_stop_id():
    for terms in replace(TERMS, rules=Rules(bad_words=((7,),))), replace(TERMS, stop_ids=(7,)):
        bench = Bench(terms, [7] * 60)
        assert bench.steps > 2 and not bench.drafts


def test_a_draft_that_the_model_refuses_does_not_fail_its_request():
    bench = Bench(guesses=[toys.RAISES] * 60)
    assert bench.drafts and bench.samples == Bench().samples


def test_a_step_with_nothing_drafted_still_overlaps_the_one_before():
    assert Bench(guesses=[], overlaps=True).events == Bench(overlaps=True).events == {"tokens fed on the device": 57}


def test_a_fault_of_the_device_is_not_put_down_to_the_drafter():
    class Faulting(Good):
        def propose(self, asks):
            raise DeviceError("an illegal address")

    with pytest.raises(DeviceError):
        Bench(guesses=[], drafter=Faulting)
