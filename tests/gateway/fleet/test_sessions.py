"""The cores of a session, where the simulation's random faults don't reach."""

import asyncio
import io
from contextlib import contextmanager

import pytest
from msgspec.structs import replace

from greenroom.actors.runtime.store import Store, digest_of
from greenroom.actors.runtime.supervisor.keeper import Keeper
from greenroom.gateway.fleet import call, files, line, switchboard
from greenroom.gateway.fleet.files import StoreShelves, read_content
from greenroom.gateway.fleet.line import Line
from greenroom.gateway.fleet.supplies import Supplier
from greenroom.gateway.fleet.survey import survey
from greenroom.gateway.fleet.switchboard import Switchboard
from greenroom.messages.cast import STARTING, Roster
from greenroom.messages.control import Bill, Listing
from greenroom.messages.media import Medium
from greenroom.messages.prompts import Settings, TokenIds
from greenroom.messages.requests import Cancel, Encoded, Handover, Job, Request, Stopping
from greenroom.messages.sampling import Sampling
from greenroom.messages.sessions import Dial, Frame, Letter, Node, Portion, Reach, Supplied
from greenroom.messages.sightings import Sighting
from greenroom.messages.speech import Speech
from greenroom.messages.wire import MESSAGE_VERSION, decode_letters, encode
from tests import toys
from tests.simulation.cluster import PATIENCE_BEATS, Cluster, Front, Machine, Shelves

REQUEST = Request("", TokenIds((1, 2, 3)), Settings(max_tokens=30, ignore_eos=True))
JOB = Job((1, 2, 3), Sampling(), Stopping(4))


@pytest.fixture
def cluster():
    """One front and one node, which have yet to speak."""
    cluster = Cluster(0)
    cluster.machines, cluster.listed, cluster.wires = {"0": Machine(cluster)}, {"0"}, []
    cluster.fronts = [Front(cluster)]
    return cluster


def start_a_stream(cluster):
    cluster.calm_down()
    (front := cluster.fronts[0]).ask(REQUEST)
    [client] = front.clients.open
    while not client.deltas:
        cluster.advance(1)
    return front, client


def reach_of(cluster):
    bill = Bill((Listing(cluster.plan.served_name, "loading", STARTING),))
    return survey(cluster.fronts[0].fleet, bill, Reach())


def test_a_reconnect_keeps_the_session_and_moves_nothing(cluster):
    front, client = start_a_stream(cluster)
    calls = dict(front.fleet.calls)
    cluster.cuts[front, "0"] = ("inbound",)
    cluster.advance(50_000)
    cluster.reconnect()
    cluster.calm_down()
    assert cluster.events["packets lost in a reconnect"] > 10
    assert (client.outcome, front.fleet.calls, cluster.events["moved in mid-stream"]) == ("finished", calls, 0)


def test_a_sighting_reaches_the_front_under_the_id_that_it_knows(cluster):
    front, client = start_a_stream(cluster)
    switchboard, [call], heard = cluster.machines["0"].switchboard, front.fleet.calls.values(), []
    stall = call.remotes[0].stall
    deliver = stall.deliver
    stall.deliver = lambda news: heard.append(news) if isinstance(news, Sighting) else deliver(news)
    for request_id in (*switchboard.stays, "a canary"):
        switchboard.hear(0, Sighting(request_id, "decode", 7))
    cluster.calm_down()
    assert heard == [Sighting(client.request.id, "decode", 7)]


def test_a_node_with_another_message_version_says_so(cluster, monkeypatch):
    monkeypatch.setattr(call, "MESSAGE_VERSION", MESSAGE_VERSION + 1)
    cluster.calm_down()
    versions = f"it speaks message version {MESSAGE_VERSION}, and this gateway speaks {MESSAGE_VERSION + 1}"
    assert reach_of(cluster).problem == f"replica 0 at 0: {versions}"
    assert not (cluster.machines["0"].switchboard.sessions or reach_of(cluster).plans)


def test_a_node_takes_only_so_many_fronts(cluster, monkeypatch):
    monkeypatch.setattr(switchboard, "MOST_SESSIONS", 0)
    cluster.calm_down()
    assert reach_of(cluster).problem.endswith("it has 0 gateways already")


def test_a_node_that_serves_another_model_is_not_used(cluster):
    [front] = cluster.fronts
    front.fleet.direct([node := Node("another", 0, "0")])
    for _ in range(2):
        cluster.advance(50_000)
        cluster.beat()
    assert (front.fleet.problems, front.router.replicas) == (
        {node: f"it serves {cluster.plan.served_name}, and not another"},
        [],
    )


def test_a_stream_waits_for_its_own_fingerprint_and_then_gives_up(cluster):
    front, client = start_a_stream(cluster)
    failures, front.fleet._return_beats = [], 20
    front.clients._check_failure = lambda client, failed, gateway: failures.append(failed)
    del cluster.machines["0"]
    cluster.wait(PATIENCE_BEATS + 1)
    assert reach_of(cluster).problem == "replica 0 at 0: it has fallen silent"
    front.router, cluster.plan = type(front.router)(None, None), replace(front.plan, fingerprint="another")
    cluster.machines["0"] = Machine(cluster)
    cluster.calm_down()
    assert (client.outcome, [one.plan.fingerprint for one in front.router.replicas]) == (None, ["another"])
    cluster.wait(20)
    assert [(one.kind, one.reason) for one in failures] == [
        (
            "unavailable",
            f"The replica was lost, and none with the fingerprint {front.plan.fingerprint} came within 20 s.",
        )
    ]


def test_a_line_whose_other_end_takes_nothing_is_bounded(monkeypatch):
    monkeypatch.setattr(line, "_MOST_WAITING_BYTES", 100_000)
    frames = []
    near = Line(1, frames.append)
    for _ in range(10_000):
        near.post([Letter(Cancel("a"))])
    assert len(frames) == line.WINDOW_FRAMES
    for _ in range(21):
        assert not near.fault
        near.beat()
    assert near.fault == "over 100000 bytes have waited for 20 s"
    waiting_bytes = near._waiting_bytes
    near.post([Letter(Cancel("a"))])
    assert near._waiting_bytes == waiting_bytes


def test_a_failover_that_overfills_the_survivor_s_line_does_not_end_that_session_too(cluster, monkeypatch):
    cluster.machines["1"] = Machine(cluster)
    cluster.calm_down()
    [front] = cluster.fronts
    for _ in range(12):
        front.ask(REQUEST)
    while not all(trip.job for trip in front.router.trips.values()):
        cluster.advance(1)
    lost = max(front.router.replicas, key=lambda replica: replica.load)
    [(node, survivor)] = [(node, one) for node, one in front.fleet.calls.items() if node.number != lost.number]
    for name in ("_MOST_WAITING_BYTES", "_WINDOW_BYTES"):
        monkeypatch.setattr(line, name, 1500)
    front.fleet.direct([node])
    assert survivor.line._waiting_bytes > 1500
    cluster.wait(1)
    cluster.advance(50_000)
    assert front.fleet.calls[node] is survivor
    assert {client.outcome for client in front.clients.all.values()} == {"finished"}


def test_what_cannot_be_read_ends_the_session():
    near = Line(1, None)
    assert near.take(Frame(1, 1, 0, encode([[{"type": "Novelty"}]]))) == []
    assert "different releases" in near.fault


def test_a_large_adapter_holds_up_no_heartbeat_request_or_image():
    there, back, heard = [], [], []
    near, far = Line(1, there.append), Line(1, back.append)
    portions = {"adapter": 200, "image": 2}
    supplier = Supplier(near, lambda digest: (Portion(digest, "", bytes(100_000)) for _ in range(portions[digest])))
    for digest in portions:
        supplier.needed[digest] += 1
        supplier.ask(digest)
    supplier.send()
    near.post([Letter(Cancel("a"))])
    near.beat()
    assert not there[-1].data and sum(len(frame.data) for frame in there) < 3 << 20
    while there:
        heard += [letter.message for letter in far.take(there.pop(0))]
        while back:
            near.take(back.pop(0))
            supplier.send()
    assert heard.index(Supplied("image")) < heard.index(Cancel("a")) < 30
    assert (len(heard), heard[-1]) == (205, Supplied("adapter"))


def test_a_job_with_media_is_tokenized_again_on_the_node_that_is_to_run_it():
    packets, submitted, shelves = [], [], Shelves(None)
    shelves.arriving = "sound"
    node = Switchboard(lambda route, packet: packets.append(packet), shelves, 7, PATIENCE_BEATS)
    node.offer(0, toys.toy_plan(), lambda *turn: submitted.extend(turn))
    node.hear(0, Roster())
    node.take(b"", Dial(1, MESSAGE_VERSION))
    request = Request("a", Speech(Medium("audio", "sound")), Settings())
    node.take(b"", Frame(7, 1, 0, encode([Letter(Handover("a", request, JOB, (5,)), 0, 1)])))
    node.flush()
    node.hear(0, Encoded(submitted[0].id, JOB))
    node.flush()
    assert [(one.job, one.output_ids) for one in submitted] == [(None, ()), (JOB, (5,))]
    told = [letter.message for one in packets if isinstance(one, Frame) for letter in decode_letters(one.data)]
    assert told and not [one for one in told if isinstance(one, Encoded)]


@pytest.mark.parametrize(
    ("spoil", "problem"),
    [
        (lambda portions: portions, None),
        (lambda portions: portions[:-1], "it arrived with another digest"),
        (lambda portions: [], "the gateway could not read it"),
        (lambda portions: portions * 2, "it is no medium or adapter of at most 400000 bytes"),
        (lambda portions: [replace(portions[0], name="../x")], "it is no medium or adapter of at most 400000 bytes"),
    ],
)
def test_a_content_is_kept_only_if_it_arrives_whole(tmp_path, monkeypatch, spoil, problem):
    @contextmanager
    def put(store, given):
        yield digest_of(given)

    async def deliver():
        delivery, outcome = StoreShelves(tmp_path, lambda: None).receive(digest), asyncio.Queue()
        for portion in spoil(list(read_content(keeper.store, digest))):
            delivery.write(portion)
        delivery.keep(outcome.put_nowait)
        return await outcome.get()

    keeper = Keeper(Store(tmp_path))
    digest = keeper.put({"image": io.BytesIO(bytes(300_000))})
    monkeypatch.setattr(Store, "put", put)  # The real one needs a supervisor.
    monkeypatch.setattr(files, "MAX_CONTENT_BYTES", 400_000)
    assert asyncio.run(deliver()) == problem
