from collections import Counter

from tests.simulation.cluster import run_seed


def test_every_request_gets_its_right_answer_once_while_links_are_cut_and_fronts_and_nodes_die():
    events = sum(map(run_seed, range(40)), Counter())
    least = {
        "finished": 150,
        "moved in mid-stream": 25,
        "packets lost in a reconnect": 30,
        "long cuts": 5,
        "fronts cut off": 5,
        "nodes killed": 5,
        "gateways killed": 5,
        "fronts killed": 5,
        "contents sent": 40,
    }
    assert not {name: events[name] for name, count in least.items() if events[name] < count}
