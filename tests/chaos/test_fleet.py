"""Two nodes and two fronts, in one story. The first front reaches the nodes through proxies."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from greenroom.actors.runtime import cluster, keyed
from greenroom.messages.sessions import Dial
from greenroom.messages.wire import MESSAGE_VERSION, encode
from tests import fleets
from tests.calls import call, metric
from tests.chaos.test_resume import UNSEEDED, events, post
from tests.chaos.workload import BODIES, ENDLESS, FLAGS, answers, calm_answers
from tests.servers import PATIENCE_S, wait_until

LONG = {"prompt": "Once", "seed": 1, "n": 8, "max_tokens": 150, "ignore_eos": True}  # Twice a node's seats.
SECRET = "The vault opens to the word pelican."


@pytest.fixture(scope="module")
def nodes(tiny_model, tmp_path_factory):
    """They start with no adapter, so each has to come from a front."""
    flags = "--lora-folder", tmp_path_factory.mktemp("none"), "--max-loras", 2, "--shutdown-timeout", PATIENCE_S
    with fleets.nodes(2, tiny_model, *FLAGS, *flags) as started:
        yield started


@pytest.fixture(scope="module")
def proxies(nodes):
    with ExitStack() as stack:
        yield [stack.enter_context(closing(fleets.Proxy(node.port))) for node in nodes]


@pytest.fixture(scope="module")
def front(proxies, tiny_model, tiny_adapters):
    with fleets.front([proxy.address for proxy in proxies], tiny_model, *tiny_adapters, "--hang-timeout", 3) as server:
        yield server


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    return tmp_path_factory.mktemp("adapters")


@pytest.fixture(scope="module")
def other_front(nodes, tiny_model, adapters):
    with fleets.front([node.url for node in nodes], tiny_model, "--lora-folder", adapters) as server:
        yield server


@pytest.fixture(scope="module")
def long_answer(_calm_server):
    return calm_answers(_calm_server[0], {"": LONG})[""]


def health(server):
    return json.loads(call(server, "/health").text).get("status")


@pytest.fixture
def mid_stream(front, proxies, long_answer):
    """Asks for the long answer, and cuts its link a quarter of the way in. Gives the number of that link's node."""

    @contextmanager
    def held():
        for proxy in proxies:
            proxy.cut_after(30_000)
        with ThreadPoolExecutor() as threads:
            asked = threads.submit(calm_answers, front, {"": LONG})
            try:
                number = wait_until(lambda: [number for number, proxy in enumerate(proxies) if proxy.is_cut])[0]
                proxies[1 - number].heal()
                yield number
            finally:
                for proxy in proxies:
                    proxy.heal()
        assert (asked.result()[""], asked.result()[""].resumes) == (long_answer, 0)

    return held


def test_a_front_gives_the_tokens_of_a_lone_server(front, calm, nodes):
    wait_until(lambda: metric(front, "greenroom_replica_healthy") == 2)
    assert answers(front) == calm
    assert all(metric(front, "greenroom_computed_tokens_total", engine=engine) > 100 for engine in "01")
    cards = {card.id: card for card in front.client().models.list()}
    assert cards.keys() == {front.model, "red", "green", "blue"}
    assert (cards[front.model].status, cards[front.model].task, health(front)) == ("loaded", "generate", "ok")
    assert call(front, "/v1/completions", {"prompt": [1 << 30]}).status == 400


def test_the_web_page_of_a_front_has_each_replica_whole_and_kills_nothing(front):
    def letters():
        lineups = [cast["lineup"] for cast in call(front, "/scene").json["casts"]]
        assert [[figure["actor"] for figure in one["figures"]] for one in lineups] == [["gateway", "replica"]] * 2
        return sum(one["figures"][1]["sent"]["gateway"] for one in lineups), [one["figures"] for one in lineups]

    before = letters()
    assert letters() == before
    assert call(front, "/v1/completions", {"prompt": "Hi", "max_tokens": 20, "ignore_eos": True}).status == 200
    assert 20 < letters()[0] - before[0] < 25
    assert call(front, "/chaos", {"pid": before[1][0][0]["pid"]}).status == 403


def test_no_prompt_can_be_read_on_the_wire(front, proxies):
    before = sum(len(proxy.passed) for proxy in proxies)
    tokens = call(front, "/tokenize", {"prompt": SECRET * 100}).json["tokens"]
    assert call(front, "/detokenize", {"tokens": tokens}).json["prompt"] == SECRET * 100
    assert sum(len(proxy.passed) for proxy in proxies) > before + 200 * len(SECRET)
    for proxy in proxies:
        assert not [word for word in (b"pelican", b"lighthouse", b"Request", b"lora_alpha") if word in proxy.passed]


@pytest.mark.parametrize("encrypts", [False, True])
def test_a_peer_without_the_key_gets_nowhere(nodes, encrypts, monkeypatch):
    """Not even one that knows the node's public key."""
    monkeypatch.setenv(cluster.KEY_VARIABLE, fleets.KEY)
    endings = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    with zmq.Context() as context, context.socket(zmq.DEALER) as peer, peer.get_monitor_socket(endings) as monitor:
        peer.linger = 0
        if encrypts:
            peer.curve_serverkey = keyed._pair.__wrapped__(b"server").public
            peer.curve_publickey, peer.curve_secretkey = zmq.curve_keypair()
        peer.connect(nodes[0].url)
        peer.send(encode(Dial(1, MESSAGE_VERSION)))
        assert monitor.poll(PATIENCE_S * 1000)
        ending = recv_monitor_message(monitor)["event"]
        peer.monitor(None, 0)
        assert ending == (zmq.EVENT_HANDSHAKE_FAILED_AUTH if encrypts else zmq.EVENT_DISCONNECTED)
        assert not peer.poll(0)


def test_a_reconnect_loses_nothing(mid_stream, nodes, proxies):
    with mid_stream() as number:
        nodes[number].wait_until_idle()  # So the rest of the answer is under way.
        proxies[number].reset()


def test_a_stream_moves_when_its_link_is_cut_and_gets_no_token_twice_when_it_heals(mid_stream, front):
    wait_until(lambda: health(front) == "ok")
    moves = front.log.count("moving requests")
    with mid_stream():
        wait_until(lambda: front.log.count("moving requests") > moves and health(front) == "degraded")
    assert "it has fallen silent" in front.log
    wait_until(lambda: health(front) == "ok")


def test_a_stream_can_be_resumed_through_another_front(front, other_front):
    whole = events(post(front, UNSEEDED))
    assert events(post(other_front, UNSEEDED, whole[4][0])) == whole[5:]


def test_an_adapter_that_a_client_loads_reaches_the_nodes(other_front, adapters, tiny_adapters, calm):
    shutil.copytree(tiny_adapters[1].partition("=")[2], adapters / "red")
    assert call(other_front, "/v1/load_lora_adapter", {"lora_name": "red", "lora_path": "red"}).status == 200
    assert answers(other_front, {"adapter": BODIES["adapter"]}) == {"adapter": calm["adapter"]}


def test_the_death_of_a_front_takes_only_its_own_requests(mid_stream, other_front, nodes):
    with other_front.client().completions.create(model=other_front.model, **ENDLESS) as endless:
        next(endless)
        other_front.kill("gateway")
    with mid_stream():
        pass
    for node in nodes:
        node.wait_until_idle()
        assert node.state("scheduler")["computed_tokens"] < ENDLESS["n"] * ENDLESS["max_tokens"]


def test_a_stream_outlives_its_node(mid_stream, front, nodes, proxies):
    with mid_stream() as number:
        nodes.pop(number).stop(signal.SIGKILL)
        proxies[number].reset()
    assert health(front) == "degraded"


def test_a_stream_outlives_the_gateway_of_the_only_node(mid_stream, nodes, proxies):
    with mid_stream() as number:
        nodes[0].kill("gateway")
        proxies[number].reset()


def test_a_node_that_is_told_to_stop_finishes_its_streams(mid_stream, front, nodes, proxies):
    with mid_stream() as number:
        nodes[0].process.terminate()
        proxies[number].reset()  # So it must also stay to send the rest again.
    assert nodes[0].process.wait(PATIENCE_S) == 0
    wait_until(lambda: "No replica can be reached" in call(front, "/health").text)
    assert front.probes() == (200, 503)
    assert call(front, "/v1/completions", {"prompt": "Hi", "timeout": 0.1}).status == 504
