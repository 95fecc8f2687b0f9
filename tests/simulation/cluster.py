"""Fronts and nodes, with their real cores, on a network that delays, loses, reconnects and is cut."""

import random
from collections import Counter, deque
from unittest.mock import patch

from msgspec.structs import replace

from greenroom.gateway.fleet import line
from greenroom.gateway.fleet.fleet import Fleet
from greenroom.gateway.fleet.supplies import ADAPTER_BEATS, needs_of
from greenroom.gateway.fleet.switchboard import Switchboard
from greenroom.gateway.replicas.policies import POLICIES
from greenroom.gateway.replicas.replica import Fitness
from greenroom.gateway.replicas.router import Router
from greenroom.messages.cast import STARTING, Actor, Roster
from greenroom.messages.requests import Cancel, Delta, Handover, Request
from greenroom.messages.sessions import Frame, Node, Portion
from greenroom.messages.wire import decode_packet, encode
from tests import toys
from tests.simulation.clients import Clients
from tests.simulation.storm import check_nothing_is_left
from tests.simulation.world import World

PATIENCE_BEATS = 3
_FAR_APART = 1000
# So that small letters are cut up, and fill the window.
_NARROW = {"FRAME_BYTES": 300, "_WINDOW_BYTES": 1200, "_LEAST_COST_BYTES": 100}


def run_seed(seed):
    try:
        with patch.dict(vars(line), _NARROW if seed % 2 else {}):
            return Cluster(seed).run()
    except Exception as error:
        raise AssertionError(f"seed {seed} failed; run it with `scripts/simulate --cluster --seed {seed}`") from error


def read_toy_content(digest):
    for part in range(4):
        yield Portion(digest, "adapter", f"{digest}:{part}".encode() * 100)


class Shelves:
    """A node's store, which frees whatever isn't held."""

    def __init__(self, cluster):
        self.cluster, self.held, self.arriving, self.deliveries = cluster, set(), None, set()

    def hold(self, digest):
        assert digest not in self.held
        if digest == self.arriving:
            self.held.add(digest)
        return digest in self.held

    def release(self, digest):
        self.held.remove(digest)

    def receive(self, digest):
        return Delivery(self, digest)


class Delivery:
    def __init__(self, shelves, digest):
        self.shelves, self.digest, self.portions = shelves, digest, []
        self.write = self.portions.append
        shelves.deliveries.add(self)

    def keep(self, done):
        assert self.portions == list(read_toy_content(self.digest)), "a request waits for a content that came short"

        def finish():
            self.shelves.cluster.events["contents sent"] += 1
            self.shelves.arriving = self.digest
            done(None)
            self.shelves.arriving = None
            self.discard()

        self.shelves.cluster.chores.append(finish)

    def discard(self):
        self.shelves.deliveries.remove(self)


class Machine(World):
    """A node. Its switchboard lives and dies with its gateway."""

    def __init__(self, cluster):
        self.cluster, self.gateway, self.switchboard, self.shelves = cluster, None, None, None
        super().__init__(cluster.rng, cluster.plan, self._hear_ledger)
        self.blamed_alone = Counter()

    @property
    def listening(self):
        return bool(self.gateway and self.gateway.running)

    def _hear_ledger(self, gateway, message):
        if gateway is not self.gateway:
            self.gateway, self.shelves = gateway, Shelves(self.cluster)
            self.switchboard = Switchboard(self._send, self.shelves, self.cluster.far_number(), PATIENCE_BEATS)
            self.switchboard.offer(0, self.plan, self._submit)
        self.switchboard.hear(0, message)

    def _submit(self, *messages):
        for message in messages:
            if isinstance(message, Request | Handover):
                assert message.id not in self.gateway.core.state.entries, "two requests have one id"
                if message.id in self.switchboard.stays:
                    assert needs_of(message).keys() <= self.shelves.held, "a request ran without its adapter"
        self.turn(self.gateway, *messages)

    def _send(self, route, packet):
        if wire := self.cluster.routes.get(route):
            wire.put(wire.inbound, packet)


class Wire:
    """A front's socket to one node."""

    def __init__(self, front, address, take):
        self.front, self.address, self.take, self.cluster = front, address, take, front.cluster
        self.outbound, self.inbound, self.route, self.closed = deque(), deque(), None, False
        self.cluster.wires.append(self)
        self.reconnect()

    def reconnect(self):
        self.cluster.routes.pop(self.route, None)
        self.route = str(self.cluster.far_number()).encode()
        self.cluster.routes[self.route] = self
        self.outbound.clear()
        self.inbound.clear()

    def send(self, packet):
        self.put(self.outbound, packet)

    def close(self):
        """What it has sent may yet arrive, however late."""
        self.closed = True

    def put(self, queue, packet):
        if self.cluster.rng.random() >= self.cluster.loss:
            queue.append(encode(packet))
        if isinstance(packet, Frame) and packet.missing:
            self.cluster.events["gaps"] += 1

    def open_queues(self):
        blocked = self.cluster.cuts.get((self.front, self.address), ())
        return [(self, name) for name in ("outbound", "inbound") if getattr(self, name) and name not in blocked]

    def deliver(self, name):
        packet, machine = decode_packet(getattr(self, name).popleft()), self.cluster.machines.get(self.address)
        if name == "inbound" and not self.closed and self.front in self.cluster.fronts:
            self.take(packet)
        elif name == "outbound" and machine and machine.listening:
            machine.switchboard.take(self.route, packet)


class Stall:
    """As a booth."""

    def __init__(self, front, replica):
        self.front, self.router, self.replica = front, front.router, replica
        submit = replica.submit

        def count(*messages):
            for message in messages:
                front.cluster.events["moved in mid-stream"] += bool(getattr(message, "output_ids", ()))
                if not isinstance(message, Cancel):
                    front.tried[message.id].add(replica)
            submit(*messages)

        replica.submit = count

    def deliver(self, message):
        if self.replica in self.router.replicas:
            self.router.hear(self.replica, message)
            return
        assert isinstance(message, Roster)
        self.replica.roster = message
        if message.problem != STARTING:
            self.router.join(self.replica)

    def shun(self):
        self.router.drain(self.replica)

    def close(self):
        if self.replica in self.router.replicas:
            self.router.remove(self.replica)


class FrontClients(Clients):
    def _check_failure(self, client, failed, gateway):
        front = self.world
        if failed.kind == "unavailable":
            assert len(front.tried[failed.id]) > 2, f"a request was given up too soon: {failed}"
        else:
            machines = [*front.cluster.machines.values(), *front.cluster.gone]
            blamed = (
                count for one in machines for id, count in one.blamed_alone.items() if id.startswith(f"{failed.id}@")
            )
            assert sum(blamed) >= 2, f"an innocent request failed: {failed}"


class Front:
    """Its clients' ids are the same as those of every other front."""

    def __init__(self, cluster):
        self.cluster, self.rng, self.plan, self.truths = cluster, cluster.rng, cluster.plan, {}
        self.tried = {}  # The sessions that each request has been given to since its last token.
        self.clients = FrontClients(self)
        self.router = Router(self.rng.choice(list(POLICIES.values()))(), self._deliver)
        self.fleet = Fleet(
            lambda address, take: Wire(self, address, take),
            read_toy_content,
            lambda replica: Stall(self, replica),
            lambda: None,
            first_call=cluster.far_number(),
            patience_beats=PATIENCE_BEATS,
            return_beats=10_000,
        )

    def ask(self, request):
        request = self.clients.enrol(request).request
        self.tried[request.id] = set()
        self.router.submit(request)

    def _deliver(self, message):
        if isinstance(message, Delta):
            trip = self.router.trips.get(message.id)
            self.tried[message.id] = {trip and trip.replica}
        self.on_client(None, message)


class Cluster:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.plan = toys.toy_plan(pages=40, context_tokens=96, step_tokens=200, seats=8, adapter_slots=seed % 3)
        self.events, self.loss, self._numbers = Counter(), 0.0, 0
        self.wires, self.routes, self.cuts, self.chores, self.gone = [], {}, {}, [], []
        self.machines = {str(number): Machine(self) for number in range(rng.choice((1, 2, 2, 3)))}
        self.fronts = [Front(self) for _ in range(rng.choice((1, 2, 2)))]
        self.listed = set(self.machines)
        self._direct()

    def far_number(self):
        self._numbers += _FAR_APART
        return self._numbers

    def run(self):
        rng = self.rng
        self.calm_down()
        self.loss = rng.choice((0, 0, 0.05))
        faults = (self.cut, self.cut, self.cut_off, self.heal, self.reconnect, self.reconnect, self.beat, self.cancel)
        faults += (self.kill_node, self.kill_gateway, self.crash, self.kill_front, self.unlist, self.wobble)
        deeds = [self.ask] * rng.randint(3, 7) + rng.choices(faults, k=rng.randint(2, 7))
        for deed in [self.ask, *rng.sample(deeds, len(deeds))]:
            deed()
            self.advance(rng.choice((0, 3, 10, 30, 100)))
        self.calm_down()
        self._check_nothing_is_left()
        return self.events + Counter(one.outcome for front in self.fronts for one in front.clients.all.values())

    def advance(self, most_events):
        """Returns False if it has fallen quiet."""
        rng = self.rng
        for _ in range(most_events):
            self.wires = [wire for wire in self.wires if wire.outbound or not wire.closed]
            queues = [queue for wire in self.wires for queue in wire.open_queues()]
            if self.chores and rng.random() < 0.1:
                self.chores.pop(0)()
            elif queues and rng.random() < 0.4:
                Wire.deliver(*rng.choice(queues))
            elif not any(machine.advance() for machine in rng.sample([*self.machines.values()], len(self.machines))):
                self._flush()
                if not (queues or self.chores or self._has_traffic()):
                    return False
            if rng.random() < 0.5:
                self._flush()
        return True

    def calm_down(self):
        self.loss, self.cuts, self.listed = 0.0, {}, set(self.machines)
        self._direct()
        for _ in range(3 * PATIENCE_BEATS):
            assert not self.advance(50_000), "the cluster never falls quiet"
            self.beat()
        self.advance(50_000)

    def beat(self):
        for front in self.fronts:
            front.fleet.beat()
        for machine in self._listening():
            machine.switchboard.beat()

    def wait(self, beats):
        for _ in range(beats):
            self.beat()
            self.advance(self.rng.choice((10, 60)))

    def ask(self):
        if fronts := [front for front in self.fronts if front.router.replicas]:
            front = self.rng.choice(fronts)
            front.ask(front.clients.random_request())

    def cancel(self):
        front = self.rng.choice(self.fronts)
        if front.clients.open:
            client = self.rng.choice(front.clients.open)
            client.outcome = "cancelled"
            front.router.submit(Cancel(client.request.id))

    def cut(self):
        """One way or both, for a moment or for long enough that the two ends must have given each other up."""
        front, address = self._victim()
        self.cuts[front, address] = ways = self.rng.choice((("inbound",), ("outbound",), ("inbound", "outbound")))
        call = next((call for node, call in front.fleet.calls.items() if node.address == address), None)
        session = call and call.line and call.line.session
        self.wait(beats := self.rng.choice((1, PATIENCE_BEATS + 1)))
        if session and beats > PATIENCE_BEATS:
            self.events["long cuts"] += 1
            assert "inbound" not in ways or call not in front.fleet.calls.values(), "a silent node was kept"
            sessions = (session for one in self._listening() for session in one.switchboard.sessions)
            assert "outbound" not in ways or session not in sessions, "a silent front was kept"
        if self.rng.random() < 0.6:
            del self.cuts[front, address]

    def cut_off(self):
        front, _ = self._victim()
        self.events["fronts cut off"] += 1
        self.cuts |= {(front, address): ("inbound", "outbound") for address in self.machines}
        self.wait(2 * PATIENCE_BEATS + 2)

    def heal(self):
        self.cuts = {}
        self.wait(2)

    def reconnect(self):
        front, address = self._victim()
        for wire in self.wires:
            if (wire.front, wire.address) == (front, address):
                self.events["packets lost in a reconnect"] += len(wire.inbound) + len(wire.outbound)
                wire.reconnect()

    def wobble(self):
        """Each replica is stalled for a moment, so its requests may be back before its old news has come."""
        front, _ = self._victim()
        replicas = list(front.fleet.replicas())
        for replica in replicas if all(one in front.router.replicas for one in replicas) else ():
            roster = replica.roster
            front.router.hear(replica, replace(roster, stalled=True))
            for trip in front.router.trips.values():
                trip.rescued = False
            front.router.hear(replica, roster)

    def kill_node(self):
        _, address = self._victim()
        self.events["nodes killed"] += 1
        self.gone.append(self.machines[address])
        self.machines[address] = Machine(self)
        self.wait(self.rng.choice((0, 2)))

    def kill_gateway(self):
        machine = self.machines[self._victim()[1]]
        if machine.listening:
            self.events["gateways killed"] += 1
            machine.kill(machine.gateway)
            self.wait(self.rng.choice((0, 2)))

    def crash(self):
        machine = self.machines[self._victim()[1]]
        if process := machine.player(self.rng.choice([actor for actor in Actor if actor is not Actor.GATEWAY])):
            machine.kill(process, own_fault=self.rng.random() < 0.3)

    def kill_front(self):
        self.events["fronts killed"] += 1
        self.fronts.remove(self._victim()[0])
        self.fronts.append(Front(self))
        self._direct()

    def unlist(self):
        self.listed ^= {self._victim()[1]}
        self._direct()

    def _direct(self):
        for front in self.fronts:
            front.fleet.direct(Node(self.plan.served_name, int(address), address) for address in sorted(self.listed))

    def _victim(self):
        """A front and a node's address, most often with a stream between them."""
        for _ in range(self.rng.choice((0, 100, 100))):
            if any(trip.output_ids for one in self.fronts for trip in one.router.trips.values()) or not self.advance(1):
                break
        busy = [(front, str(trip.replica.number)) for front in self.fronts for trip in front.router.trips.values()]
        return self.rng.choice(busy or [(front, address) for front in self.fronts for address in self.machines])

    def _listening(self):
        return [machine for machine in self.machines.values() if machine.listening]

    def _flush(self):
        for machine in self._listening():
            machine.switchboard.flush()

    def _has_traffic(self):
        return any(wire.open_queues() for wire in self.wires) or any(one.advance() for one in self.machines.values())

    def _check_nothing_is_left(self):
        for front in self.fronts:
            assert not front.clients.open, f"{[client.request.id for client in front.clients.open]} never ended"
            assert not (front.router.trips or front.fleet.lost or front.fleet.problems)
            assert [one.fitness for one in front.router.replicas] == [Fitness.SERVING] * len(self.machines)
            assert {one.gateways for one in front.router.replicas} == {len(self.fronts)}
            assert not any(call._stays or call._supplier.needed for call in front.fleet.calls.values())
        for machine in self.machines.values():
            check_nothing_is_left(machine)
            assert not (machine.switchboard.stays or machine.shelves.deliveries)
            assert len(machine.switchboard.sessions) == len(self.fronts), "a dead front still has its session"
            for _ in range(ADAPTER_BEATS * bool(machine.shelves.held)):
                machine.switchboard._pantry.beat()
            assert not machine.shelves.held, "a content is held for good"
