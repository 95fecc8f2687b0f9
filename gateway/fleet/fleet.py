"""A front's core: it keeps a call to each node, and gives up on those that fall silent. It has no socket or clock.

A replica lasts as long as its session. One that is lost stays in its router as a stalled one, until another with its
fingerprint is heard to be well. So streams outlive a time with no replica, and a front that is cut off from all its
nodes doesn't pass them from one dead link to the next.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import structlog
from msgspec.structs import replace

from greenroom.gateway.fleet.call import Call, Remote, Stall, Wire
from greenroom.gateway.fleet.line import BEAT_S
from greenroom.gateway.fleet.supplies import Read
from greenroom.gateway.replicas.replica import Fitness, Replica
from greenroom.messages.cast import STARTING
from greenroom.messages.requests import Failed
from greenroom.messages.sessions import Node, Packet

log = structlog.get_logger()

Connect = Callable[[str, Callable[[Packet], None]], Wire]  # Takes an address, and where its packets are to go.

_NO_ANSWER = "it doesn't answer, so it is down, is out of reach or has another key"


class Fleet:
    def __init__(
        self,
        connect: Connect,
        read: Read,
        welcome: Callable[[Replica], Stall],
        changed: Callable[[], None],
        *,
        first_call: int,
        patience_beats: int,
        return_beats: int,
    ) -> None:
        """`first_call` must be far from any other front's. A lost replica's requests wait for `return_beats`."""
        self.calls: dict[Node, Call] = {}
        self.lost: list[Remote] = []
        self.problems: dict[Node, str] = {}  # Of those that have no session.
        self._connect = connect
        self._read = read
        self._welcome = welcome
        self._changed = changed
        self._numbers = itertools.count(first_call)
        self._patience_beats = patience_beats
        self._return_beats = return_beats

    def replicas(self) -> Iterator[Replica]:
        """Those that have a session."""
        return (remote.replica for call in self.calls.values() for remote in call.remotes.values())

    def direct(self, nodes: Iterable[Node]) -> None:
        wanted = dict.fromkeys(nodes)
        self.problems = {node: problem for node, problem in self.problems.items() if node in wanted}
        self._end([self.calls.pop(node) for node in list(self.calls) if node not in wanted])
        for node in wanted:
            if node not in self.calls:
                self._dial(node)
        self._changed()

    def beat(self) -> None:
        if self.lost:
            self._settle_the_lost()
        calls, reasons = self.calls.values(), {}
        # Sessions that one cut has silenced may be a beat apart. They end together, or one would get another's streams.
        limit_beats = self._patience_beats - any(one.line and one.silent_beats >= self._patience_beats for one in calls)
        for call in calls:
            if call.line and (call.line.fault or call.silent_beats >= limit_beats):
                reasons[call] = call.line.fault or "it has fallen silent"
            elif call.silent_beats >= self._patience_beats:
                reasons[call] = call.refusal or _NO_ANSWER
            else:
                call.beat()
        self._redial(reasons)

    def _dial(self, node: Node) -> None:
        """On a new connection, since TCP may take minutes to find that a link has healed."""
        number = next(self._numbers)
        wire = self._connect(node.address, partial(self._take, node, number))
        self.calls[node] = Call(node, number, wire, self._read, self._welcome)

    def _take(self, node: Node, number: int, packet: Packet) -> None:
        call = self.calls.get(node)
        if not (call and call.number == number):
            return
        if call.take(packet):
            if self.problems.pop(node, None):
                log.info("reached a replica", replica=node.number, address=node.address)
            self._changed()
        elif call.hung_up:
            self._redial({call: "it has ended the session"})
        elif call.refusal and not call.line:
            self._note(node, call.refusal)

    def _redial(self, reasons: Mapping[Call, str]) -> None:
        for call, reason in reasons.items():
            self._note(call.node, reason)
            self._dial(call.node)
        self._end(reasons)

    def _note(self, node: Node, problem: str) -> None:
        if self.problems.get(node) != problem:
            self.problems[node] = problem
            log.warning("can't reach a replica", replica=node.number, address=node.address, reason=problem)
            self._changed()

    def _end(self, calls: Iterable[Call]) -> None:
        """All are marked before a router hears of the first, so that it moves no stream to the second."""
        lost = []
        for call in calls:
            call.close()
            lost += [remote for remote in call.remotes.values() if remote.replica.roster.problem != STARTING]
        for remote in lost:
            remote.replica.roster = replace(remote.replica.roster, problem=None, stalled=True)
        for remote in lost:
            remote.stall.deliver(remote.replica.roster)
            self._changed()
        self.lost += lost

    def _settle_the_lost(self) -> None:
        calls = (call for call in self.calls.values() if not call.silent_beats)
        heard = (remote.replica for call in calls for remote in call.remotes.values())
        well = {(one.plan.served_name, one.plan.fingerprint) for one in heard if one.fitness < Fitness.STALLED}
        served = {model for model, _ in well}
        for remote in list(self.lost):
            remote.lost_beats += 1
            replica, plan = remote.replica, remote.replica.plan
            if (plan.served_name, plan.fingerprint) in well or (replica.idle and plan.served_name in served):
                self._give_up(remote)
            elif remote.lost_beats > self._return_beats:
                waited = f"none with the fingerprint {plan.fingerprint} came within {self._return_beats * BEAT_S:g} s"
                for request_id in sorted(replica.encoding | replica.running):
                    remote.stall.deliver(Failed(request_id, "unavailable", f"The replica was lost, and {waited}."))
                self._give_up(remote)

    def _give_up(self, remote: Remote) -> None:
        self.lost.remove(remote)
        remote.stall.close()
        self._changed()
