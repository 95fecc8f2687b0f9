from collections import Counter

from tests.simulation.chats import Workload, run_chats
from tests.simulation.fleet import SEEDS_IN_A_ROW, run_seed


def test_every_request_gets_its_right_answer_once_while_replicas_die_return_join_and_leave():
    events = sum(map(run_seed, range(SEEDS_IN_A_ROW)), Counter())
    least = {
        "finished": 120,
        "moved in mid-stream": 30,
        "wipe-outs": 30,
        "crash loops": 5,
        "taken away": 5,
        "bombs": 8,
    }
    assert not {name: events[name] for name, count in least.items() if events[name] < count}


def test_cache_aware_routing_over_four_replicas_has_nine_tenths_of_the_hits_of_one_cache():
    """The benchmark's first workload, with a quarter of the tokens and rather less of the cache."""
    chats = Workload(
        requests=600, system_tokens=128, turn_tokens=(12, 88), answer_tokens=4, pause_s=1, cache_tokens=3072
    )
    one, aware, *others = (run_chats(chats, policy) for policy in (None, "cache_aware", "least_loaded", "round_robin"))
    assert one.hit_rate < run_chats(chats._replace(cache_tokens=1 << 15), None).hit_rate - 0.05, "nothing is evicted"
    assert aware.hit_rate >= 0.9 * one.hit_rate
    assert all(other.hit_rate < 0.7 * one.hit_rate for other in others)
    assert aware.largest_share < 0.33
