from collections import Counter

import pytest

from greenroom.messages.prompts import Settings, TokenIds
from greenroom.messages.requests import Request
from tests import toy_media
from tests.simulation.fleet import SEEDS_IN_A_ROW, Fleet, run_seed
from tests.simulation.storm import KINDS
from tests.simulation.wharf import STAGES


def test_every_request_gets_its_right_answer_while_transfers_fail_and_casts_die_at_each_point_of_one():
    events = sum(map(run_seed, range(SEEDS_IN_A_ROW, 2 * SEEDS_IN_A_ROW)), Counter())
    least = {"finished": 150, "handed over": 80, "pages carried": 100, "transfers failed": 20}
    least |= {f"struck with a {stage}": 3 for stage in STAGES}
    assert not {name: events[name] for name, count in least.items() if events[name] < count}


@pytest.mark.parametrize("kinds", sorted(set(KINDS)))
@pytest.mark.parametrize("seed", range(SEEDS_IN_A_ROW, SEEDS_IN_A_ROW + 4))
def test_the_cast_that_decodes_computes_only_the_last_page_of_a_prompt(kinds, seed):
    """The seeds have few frames and many, and pages that the executor copies."""
    fleet = Fleet(seed, kinds=kinds, pages=80)
    fleet.router.short_tokens = 16
    fleet.calm_down()
    heard = [toy_media.RED] * fleet.plan.model.source_tokens
    for token, length in enumerate((64, 65, 79), start=1):
        decoders = [cast.model for cast in fleet.casts if not cast.replica.prefills]
        before = sum(model.computed_tokens for model in decoders)
        prompt = TokenIds((*heard, *[token] * (length - len(heard))))
        fleet.send(Request("", prompt, Settings(max_tokens=12, ignore_eos=True)))
        fleet.calm_down()
        assert 0 < sum(model.computed_tokens for model in decoders) - before <= 11 + length % 16
    assert [client.outcome for client in fleet.clients.all.values()] == ["finished"] * 3
