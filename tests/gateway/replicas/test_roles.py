"""Where requests go among replicas that prefill and replicas that decode."""

from unittest.mock import Mock, call

import pytest
from msgspec.structs import replace

from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.serve import choose_models
from greenroom.gateway.replicas.policies import CacheAware
from greenroom.gateway.replicas.replica import Replica
from greenroom.gateway.replicas.router import SHORT_TOKENS, Router
from greenroom.messages.cast import Roster
from greenroom.messages.config import Options
from greenroom.messages.handoff import Source
from greenroom.messages.requests import Cancel, Delta, Handover, Request
from greenroom.messages.tiers import Tiering
from tests.gateway.replicas.test_router import JOB, PROMPT, ask
from tests.toys import toy_plan

REQUEST = Request("a", PROMPT, None)
SOURCE = Source("address", "a")
FIRST = Delta("a", 1, 0, 5, 0, "Hi", lender=SOURCE)


def router_of(*roles):
    router = Router(CacheAware(), Mock())
    for number, role in enumerate(roles):
        router.join(Replica(number, replace(toy_plan(), kv_pages=99, tiering=Tiering(role=role)), Mock()))
    return router, *router.replicas


def test_a_request_is_handed_over_after_its_first_token_and_its_lender_is_needed_until_the_second():
    router, prefiller, decoder = router_of("prefill", "decode")
    assert ask(router, REQUEST) == [0]
    router.hear(prefiller, FIRST)
    router.hear(prefiller, Delta("a", 1, 1, 6, 2, " late", lender=SOURCE))
    prefiller.submit.assert_called_with(Cancel("a"))
    assert decoder.submit.call_args_list == [call(Handover("a", REQUEST, JOB, (5,), 2, SOURCE))]
    assert not prefiller.idle and not prefiller.load
    router.hear(decoder, Delta("a", 1, 1, 6, 2, " you"))
    assert prefiller.idle and router.trips["a"].output_ids == [5, 6]


def test_an_answer_of_one_token_never_reaches_a_replica_that_decodes():
    router, prefiller, decoder = router_of("prefill", "decode")
    ask(router, REQUEST)
    router.hear(prefiller, replace(FIRST, finish_reason="length"))
    decoder.submit.assert_not_called()
    assert prefiller.idle


def test_a_prompt_that_is_short_or_mostly_cached_goes_straight_to_a_replica_that_decodes():
    router, prefiller, *_ = router_of("prefill", "decode", "decode")
    assert ask(router, Request("short", PROMPT, None), job=replace(JOB, prompt_ids=(7,) * SHORT_TOKENS)) == [1]
    ask(router, REQUEST)
    router.hear(prefiller, FIRST)
    assert router.trips["a"].replica.number == 2
    router.hear(router.replicas[2], Delta("a", 1, 1, 6, 2, " you"))
    turns = [replace(JOB, prompt_ids=JOB.prompt_ids + (7,) * more) for more in (SHORT_TOKENS + 1, SHORT_TOKENS)]
    assert [ask(router, Request(str(index), PROMPT, None), job=job) for index, job in enumerate(turns)] == [[0], [2]]


def test_a_long_prompt_whose_pages_have_yet_to_reach_a_replica_that_decodes_is_not_computed_there():
    router, prefiller, _ = router_of("prefill", "decode")
    ask(router, REQUEST)
    router.hear(prefiller, FIRST)
    assert ask(router, Request("during the transfer", PROMPT, None)) == [0]
    router.submit(Cancel("a"))
    assert ask(router, Request("after it was called off", PROMPT, None)) == [0]


def test_hand_overs_that_come_together_are_spread_out():
    router, prefiller, *decoders = router_of("prefill", "decode", "decode")
    for name in "abcdef":
        ask(router, Request(name, PROMPT, None), job=replace(JOB, cache_salt=name))
        router.hear(prefiller, replace(FIRST, id=name))
    assert [decoder.load for decoder in decoders] == [3, 3]


def test_the_choices_of_a_prompt_share_one_replica_of_each_role():
    router, *_ = router_of("prefill", "prefill", "decode", "decode")
    choices = [Request(str(choice), PROMPT, None, choice=choice) for choice in range(20)]
    assert ask(router, *choices) == [0] * 20
    for request in choices:
        router.hear(router.replicas[0], replace(FIRST, id=request.id))
    assert [replica.load for replica in router.replicas] == [0, 0, 20, 0]


def test_with_one_role_down_the_other_does_both_until_it_is_back():
    router, prefiller, decoder = router_of("prefill", "decode")
    router.hear(decoder, Roster(stalled=True))
    assert ask(router, REQUEST) == [0]
    router.hear(prefiller, FIRST)
    assert router.trips["a"].replica is prefiller
    router.hear(decoder, Roster())
    router.hear(prefiller, Delta("a", 1, 1, 6, 2, " you", lender=SOURCE))
    decoder.submit.assert_called_once_with(Handover("a", REQUEST, JOB, (5, 6), 6, SOURCE))
    router.hear(prefiller, Roster(stalled=True))
    assert ask(router, Request("b", PROMPT, None), job=replace(JOB, cache_salt="new")) == [1]


def test_a_request_that_has_outlived_three_replicas_with_no_token_is_refused():
    router, *_ = router_of(*["decode"] * 5)
    ask(router, REQUEST)
    for _ in range(3):
        router.remove(router.trips["a"].replica)
    assert not router.trips and router._deliver.call_args.args[0].kind == "unavailable"


def test_scaling_keeps_the_replicas_that_prefill_while_one_is_left_to_decode():
    options = Options(data_parallel_size=3, prefill_replicas=2)
    assert ["".join(role[0] for role in options.roles(count)) for count in (1, 2, 3, 4)] == ["d", "pd", "ppd", "ppdd"]
    assert [options.in_role(role).role_of() for role in options.roles(3)] == options.roles(3)
    assert Options(data_parallel_size=2).roles(3) == [None] * 3


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"data_parallel_size": 1}, "--prefill-replicas 1 leaves no replica to decode"),
        ({"prefill_replicas": 0, "kv_transport": "tcp"}, "--kv-transport needs --prefill-replicas"),
        ({"ray_address": "head:1", "kv_transport": "shm"}, "shm can't reach another machine"),
        ({"enable_expert_parallel": True}, "replicas that share experts take each step together"),
    ],
)
def test_roles_that_cannot_work_are_refused(given, cause):
    given = {"data_parallel_size": 2, "prefill_replicas": 1} | given
    with pytest.raises(CommandError, match=cause):
        choose_models([], None, given)
    with pytest.raises(CommandError, match=f"^first: .*{cause}"):
        choose_models(["first", "second"], None, given)
