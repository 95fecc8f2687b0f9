import asyncio
import json
import socket
from contextlib import asynccontextmanager

import msgspec
import pytest
import zmq
import zmq.asyncio
from msgspec.structs import replace

from greenroom.actors.kv_manager import KvManager
from greenroom.actors.kv_manager.publisher import endpoints_of
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import StartError
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.serve import choose_models
from greenroom.messages.cast import Actor
from greenroom.messages.control import Setup
from greenroom.messages.kv_events import AllBlocksCleared, KvEvents, Subscribed
from greenroom.messages.model import NO_PAGE
from greenroom.messages.pages import MEDIA_BIT, Commit, Holdings, Interest, Match, Release, Want
from greenroom.messages.wire import encode
from tests.routers import Mirror, reserved_port
from tests.toys import toy_plan

A, B, C = (1,) * 16, (2,) * 16, (3,) * 16
PICTURE = (4,) * 15 + (MEDIA_BIT | 5,)
PATIENCE_MS = 120_000


def setup_with(replica=0, options=(), names=("toy",), **fields):
    given = {"kv_events_config": json.dumps({"enable_kv_cache_events": True} | fields), **dict(options)}
    return Setup(Actor.KV_MANAGER, "", choose_models(list(names), None, given)[0], "", replica=replica)


class Bench:
    """A core alone, which opens no socket."""

    def __init__(self, setup=None, **sizes):
        self.manager = KvManager.build(setup or setup_with(), toy_plan(**sizes), Board())
        self.mirror, self.batches = Mirror(), []

    def tell(self, message):
        sent = [send.message for send in self.manager.handle(message)]
        for batch in (one for one in sent if isinstance(one, KvEvents)):
            self.batches.append(batch)
            self.mirror.read(encode((0.0, batch.events, 0)))
        return sent

    def run(self, tokens, salt="", **interest):
        """A sequence that finds nothing cached, and is computed in one run."""
        self.tell(Match("one", 1, (*tokens, 9), salt, Interest(**interest)))
        tables, pages = [], len(tokens) // 16
        for group in self.manager.plan.model.cache_groups:
            granted = self.tell(Want(1 if group.kind == "recurrent" else pages, group.pool))[0].pages
            tables.append((NO_PAGE,) * (pages - len(granted)) + granted)
        self.tell(Commit("one", tokens, tuple(tables)))
        self.tell(Release("one"))


def test_events_have_the_fields_of_vllm_in_its_order():
    bench = Bench(pages=2)
    bench.run(A + B)
    bench.tell(Want(2))
    first, second = bench.batches[1].events[0].block_hashes
    stored = {"type": "BlockStored", "block_hashes": [first, second], "parent_block_hash": None, "token_ids": A + B}
    assert [encode(event) for batch in bench.batches for event in batch.events] == [
        encode({"type": "AllBlocksCleared"}),
        encode(stored | {"block_size": 16, "lora_id": None, "medium": "GPU", "lora_name": None}),
        encode({"type": "BlockRemoved", "block_hashes": [second, first], "medium": "GPU"}),
    ]


@pytest.mark.parametrize("fields", [{"enable_kv_cache_events": False}, {"publisher": "null"}])
def test_nothing_is_kept_or_opened_while_events_are_off(fields):
    bench = Bench(setup := setup_with(**fields))
    bench.run(A + B)
    assert not (bench.batches or bench.manager.state.herald.blocks)
    assert bench.manager.front(setup, print) is None


def test_only_what_tokens_and_a_lasting_name_decide_is_published():
    bench, changing = Bench(), Bench(setup_with(options={"lora_folder": "adapters"}))
    for one in bench, changing:
        one.run(A, "salt", private=True)
        one.run(B, "weights", adapter="red")
        one.run(C + PICTURE + A)
    assert set(bench.mirror.blocks.values()) == {("red", B), (None, C)}
    assert set(changing.mirror.blocks.values()) == {(None, C)}


def test_a_branch_ends_where_every_group_can_start():
    bench = Bench(kinds="full recurrent")
    bench.run(A + PICTURE + B)
    assert not bench.mirror.blocks
    bench.run(B + C)
    assert bench.mirror.cached_tokens(B + C) == 32
    bench.tell(Want(bench.manager.plan.state_slots, bench.manager.plan.model.cache_groups[-1].pool))
    assert len(bench.manager.state.stocks[0].tree.nodes) == 5 and not bench.mirror.blocks


def test_a_subscriber_hears_all_again_in_batches_and_a_new_generation_clears_it():
    bench = Bench(pages=600)
    bench.run(A * 600)
    bench.mirror, bench.batches = Mirror(), []
    bench.tell(Subscribed())
    assert (bench.mirror.cached_tokens(A * 600), len(bench.batches)) == (9600, 3)
    bench.tell(Holdings(1, ((), ())))
    assert not bench.mirror.blocks


def test_a_model_with_two_rope_regimes_is_refused():
    Bench(short_rope=128, context_tokens=128)
    with pytest.raises(StartError, match="lower --max-model-len to 64"):
        Bench(short_rope=64, context_tokens=128)


@pytest.mark.parametrize(
    ("host", "fields", "expected"),
    [
        ("0.0.0.0", {}, [("127.0.0.1", 5559, True)]),
        ("127.0.0.1", {"endpoint": "tcp://*:70"}, [("127.0.0.1", 72, True)]),
        ("0.0.0.0", {"endpoint": "tcp://*:70"}, [("0.0.0.0", 72, True)]),
        ("", {"endpoint": "tcp://r:70", "replay_endpoint": "tcp://[::1]:80"}, [("r", 72, False), ("::1", 82, True)]),
    ],
)
def test_where_the_third_replica_would_publish(host, fields, expected):
    assert endpoints_of(setup_with(2, {"host": host}, **fields)) == expected


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"colour": 1}, "unknown field colour"),
        ({"publisher": "kafka"}, "'kafka' - at publisher"),
        ({"hwm": -1}, "at hwm"),
        ({"endpoint": "ipc://events"}, "endpoint 'ipc://events' isn't supported"),
        ({"replay_endpoint": "tcp://*:0"}, "replay_endpoint .* from 1 to 65535"),
        ({"names": ("one", "two")}, "port 5557 is used twice"),
        ({"replay_endpoint": "tcp://*:5557"}, "port 5557 is used twice"),
        ({"replay_endpoint": "tcp://*:5558", "options": {"data_parallel_size": 2}}, "port 5558 is used twice"),
    ],
)
def test_what_cant_be_honoured_is_refused_by_name(fields, cause):
    with pytest.raises(CommandError, match=f"--kv-events-config: .*{cause}"):
        setup_with(**fields)


def test_a_port_that_is_taken_stops_a_start_but_no_swap():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        setup = setup_with(endpoint=f"tcp://*:{(port := taken.getsockname()[1])}")
        with pytest.raises(StartError, match=f"port {port}: Address already in use"):
            KvManager.preload(setup)
        KvManager.preload(replace(setup, plan=toy_plan()))


@asynccontextmanager
async def publishing(setup, submit):
    front = KvManager.build(setup, toy_plan(), Board()).front(setup, submit)
    running, context = asyncio.create_task(front.run()), zmq.asyncio.Context()
    context.setsockopt(zmq.RCVTIMEO, PATIENCE_MS)
    try:
        yield front, context
    finally:
        running.cancel()
        await asyncio.wait([running])
        context.destroy(linger=0)


def test_a_replica_reaches_a_router_that_listens_and_replays_its_last_batches(tmp_path):
    async def story(port, replay_port):
        heard = asyncio.Queue()
        ends = {"endpoint": f"tcp://127.0.0.1:{port - 1}", "replay_endpoint": f"tcp://*:{replay_port - 1}"}
        setup = replace(setup_with(1, topic="kv@", buffer_steps=3, **ends), run_folder=str(tmp_path))
        async with publishing(setup, heard.put_nowait) as (front, context):
            router, asker = context.socket(zmq.SUB), context.socket(zmq.DEALER)
            router.subscribe(b"kv")
            router.bind(f"tcp://127.0.0.1:{port}")
            first = router.recv_multipart()  # A SUB that listens subscribes only while it is being read.
            assert await asyncio.wait_for(heard.get(), PATIENCE_MS / 1000) == Subscribed()
            for _ in range(4):
                front.deliver(KvEvents((AllBlocksCleared(),)))
            live = [await first, *[await router.recv_multipart() for _ in range(3)]]
            assert [frames[:2] for frames in live] == [[b"kv@", number.to_bytes(8)] for number in range(4)]
            time_s, events, replica = msgspec.msgpack.decode(live[0][2])
            assert (type(time_s), events, replica) == (float, [{"type": "AllBlocksCleared"}], 1)
            asker.connect(f"tcp://127.0.0.1:{replay_port}")
            await asker.send_multipart([b"no request"])
            for start, kept in (0, live[1:]), (3, live[3:]):
                await asker.send_multipart([b"", start.to_bytes(8)])
                for frames in *kept, [b"", (-1).to_bytes(8, signed=True), b""]:
                    assert await asker.recv_multipart() == [b"", *frames]

    with reserved_port() as port, reserved_port() as replay_port:
        asyncio.run(story(port, replay_port))
