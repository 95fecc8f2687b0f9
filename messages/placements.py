"""Replicas that Ray places: what a front, its agent and the replicas' hosts tell each other. No request is in it."""

from typing import Literal

from greenroom.messages.base import Message, Value
from greenroom.messages.config import Options
from greenroom.messages.tiers import ReplicaRole

ReplicaState = Literal["unplaced", "starting", "serving", "draining", "failed", "silent"]


class Charter(Value, frozen=True):
    """What all the replicas of a model have in common. Ray's head keeps it for as long as it keeps them."""

    message_version: int
    options: Options
    working_folder: str  # That of the gateway which wrote this, for the options' relative paths.
    cpus: int  # Each replica's.
    gpus: int
    key_digest: str
    generated_key: str | None = None  # An operator's key never passes through Ray.


class Placement(Value, frozen=True):
    """One replica, as its host last reported it."""

    model: str
    replica: int
    role: ReplicaRole | None = None
    state: ReplicaState = "unplaced"
    node: str = ""  # The machine's address.
    pid: int | None = None  # Its supervisor's, on that machine.
    address: str = ""  # Where fronts reach it.
    restarts: int = 0
    problem: str | None = None
    known_to: tuple[str, ...] = ()  # The gateways that have been given that address.


class Enlist(Message, frozen=True):
    """A front to its agent, first of all: join these models' replicas, or start those that Ray doesn't have."""

    ray_address: str
    models: tuple[Options, ...]
    working_folder: str
    key: str | None = None
    generated: bool = False  # The key is one that an earlier agent of this front came back with.


class Enlisted(Message, frozen=True):
    """The agent's answer."""

    key: str
    sizes: tuple[int, ...]  # The --data-parallel-size that each model's replicas were started with.


class Placements(Message, frozen=True):
    """The agent to its front, on each change."""

    replicas: tuple[Placement, ...] = ()


class Depart(Message, frozen=True):
    """A front to its agent, as it stops. The replicas end unless they have another gateway."""


class Appoint(Message, frozen=True):
    """A host to the supervisor that it has started: be this replica."""

    charter: Charter
    options: Options  # The charter's, as they are for this one replica.
    replica: int
    node: str
