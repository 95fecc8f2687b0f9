"""The envelopes that actors exchange, and the codec for everything on the wire."""

import msgspec

from greenroom.messages import (
    adapters,
    backstage,
    cast,
    control,
    handoff,
    kv_events,
    pages,
    placements,
    requests,
    scene,
    sessions,
    sightings,
    steps,
    tiers,
)
from greenroom.messages.base import Message

# Raise this with any change to a wire type: `greenroom swap` refuses code that has another number.
MESSAGE_VERSION = 1

CoreMessage = (
    cast.Cue
    | cast.Roster
    | cast.Progress
    | cast.Verdict
    | cast.Drain
    | requests.Request
    | requests.Encoded
    | requests.Handover
    | requests.Sequence
    | requests.Cancel
    | requests.Begin
    | requests.Delta
    | requests.Failed
    | requests.Census
    | requests.Load
    | steps.Join
    | steps.Leave
    | steps.Step
    | steps.Collect
    | steps.Sampled
    | steps.Scores
    | steps.Tokens
    | steps.Resume
    | adapters.Place
    | adapters.Placed
    | pages.Match
    | pages.Matched
    | pages.Watch
    | pages.Unwatch
    | pages.Warmth
    | pages.Commit
    | pages.Release
    | pages.Want
    | pages.Grant
    | pages.Holdings
    | kv_events.KvEvents
    | kv_events.Subscribed
    | tiers.Copy
    | tiers.Copied
    | tiers.Seek
    | tiers.Read
    | tiers.Write
    | tiers.Filed
    | tiers.Overdue
    | tiers.Tallies
    | handoff.Moored
    | handoff.Fetch
    | handoff.Fetched
    | handoff.Borrow
    | handoff.Lent
    | handoff.Returned
    | backstage.Prepared
    | backstage.Landed
    | backstage.Slow
    | backstage.Timed
    | sightings.Sighting
)
ControlMessage = (
    control.Hello
    | control.Setup
    | control.Bill
    | control.Demand
    | control.Engage
    | control.Claim
    | control.Allowance
    | control.Loading
    | control.Loaded
    | control.Fork
    | control.Born
    | control.Ready
    | control.Refused
    | control.Ping
    | control.Taps
    | control.Tap
    | control.Inspect
    | control.ListProcesses
    | control.Processes
    | control.Swap
    | control.Scale
    | control.Roll
    | control.Keep
    | control.Done
    | placements.Enlist
    | placements.Enlisted
    | placements.Placements
    | placements.Depart
    | placements.Appoint
    | scene.Glance
    | scene.Scene
    | scene.Kill
    | sessions.Nodes
    | sessions.Reach
)
# Watching the actors causes these, so they aren't counted as the actors' traffic.
CENSUS_MESSAGES = frozenset((requests.Census, requests.Load, tiers.Tallies))


class Envelope(Message, frozen=True):
    """Actor to actor. The receiver opens it once it has seen the roster that the sender had."""

    sender: cast.Actor
    epoch: int
    roster: int
    number: int


class Post(Envelope, frozen=True):
    """All that one turn of a core has for one peer. Posts are numbered from 1 on each edge."""

    messages: tuple[CoreMessage, ...]


class Probe(Envelope, frozen=True):
    """Repeats the last number posted until it is acknowledged, so that a lost last Post is noticed."""


class Receipt(Envelope, frozen=True):
    """Every Post up to this number has arrived. `missing` asks for the later ones again."""

    missing: bool = False


encode = msgspec.msgpack.Encoder().encode
decode_envelope = msgspec.msgpack.Decoder(Post | Probe | Receipt).decode
decode_packet = msgspec.msgpack.Decoder(sessions.Packet).decode
decode_letters = msgspec.msgpack.Decoder(list[sessions.Letter]).decode
decode_message = msgspec.msgpack.Decoder(CoreMessage | ControlMessage).decode
