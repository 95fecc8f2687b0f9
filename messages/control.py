"""Between the supervisor and its children or the debug commands. None of this reaches a core."""

from typing import Literal

from msgspec import Raw
from msgspec.structs import replace

from greenroom.messages.base import Message, Value
from greenroom.messages.cast import Actor, Roster
from greenroom.messages.config import Options
from greenroom.messages.layout import Rank
from greenroom.messages.model import Task
from greenroom.messages.placements import Placement
from greenroom.messages.plan import Plan


class Hello(Message, frozen=True):
    """Understudy to supervisor, once its code is imported. Every message version keeps this one as it is."""

    message_version: int


class Listing(Value, frozen=True):
    """A model that the server offers."""

    name: str
    status: Literal["unloaded", "loading", "loaded", "failed"] = "unloaded"
    problem: str | None = None  # Why it can't serve.
    unloads: bool = False
    takes_adapters: bool = False  # From clients.
    task: Task | None = None  # These are known from its first load on.
    max_model_len: int | None = None
    reranks: bool = False  # It is a classifier with one label.
    degraded: bool = False  # One of its replicas can't serve just now.

    def described_by(self, plan: Plan) -> "Listing":
        info = plan.model
        reranks = bool(info.task == "classify" and info.pooler and len(info.pooler.labels) == 1)
        return replace(self, task=info.task, max_model_len=plan.max_model_len, reranks=reranks)


class Bill(Message, frozen=True):
    """Supervisor to every gateway, whenever a listing changes."""

    listings: tuple[Listing, ...] = ()


class Demand(Message, frozen=True):
    """Gateway to supervisor, at its start and on each change: those models that unload and have requests."""

    models: tuple[str, ...] = ()


class Engage(Message, frozen=True):
    """Supervisor to gateway, with the descriptors of a link and a board: keep a ledger for one more cast.

    The link has that cast's Setup, and is from then on like any actor's.
    """

    address: str


class Setup(Message, frozen=True):
    """Supervisor to understudy, in answer to Hello. Only the gateway's inherits the listener. A Fork has one too."""

    actor: Actor
    implementation: str
    options: Options
    folder: str
    plan: Plan | None = None  # None until the weights are loaded.
    listener_fd: int = -1
    arena_fds: tuple[int, ...] = ()  # Filled in at each fork, as is the next, for an actor that moves pages.
    frames_fd: int = -1  # The host memory that pages are copied to.
    run_folder: str = ""  # Private to this server, and removed when it stops.
    models: tuple[Options, ...] = ()  # For a front's gateway, which has no casts to learn them from.
    label: str = ""  # The model's name, if the server has several.
    replica: int = 0  # No other live cast of its model has this number.
    bill: Bill = Bill()  # For the gateway.
    rank: Rank = Rank()  # For an executor or its loader, as is the next.
    meeting: str = ""  # A file through which the ranks find each other.

    @property
    def replica_label(self) -> int | None:
        """None for the cast of a model that was started with no others."""
        return self.replica if self.replica or self.options.data_parallel_size > 1 else None


class Claim(Message, frozen=True):
    """Each loader to supervisor, before it takes any memory: the least that its cast can run in, on each GPU."""

    fixed_bytes: int  # All but the KV cache.
    cache_bytes: int
    available_bytes: int  # What the machine could give it now.
    gpus: tuple[int, ...] = ()  # Among the visible ones. With none, the memory is the host's.
    host_tier_bytes: int = 0  # Among the fixed ones.

    @property
    def on_gpu(self) -> bool:
        return bool(self.gpus)

    @property
    def least_bytes(self) -> int:
        return self.fixed_bytes + self.cache_bytes


class Allowance(Message, frozen=True):
    """Supervisor to each loader, once there is room for its claim: the most that it may take."""

    total_bytes: int


class Loading(Message, frozen=True):
    """A loader to supervisor, as it fills its rank's arena."""

    share: float
    note: str = ""  # For the operator, of a slow stage that follows.


class Loaded(Message, frozen=True):
    """A loader to supervisor: its arena is full and sealed. A lasting one's descriptors come with this."""

    plan: Plan


class Fork(Message, frozen=True):
    """Supervisor to understudy, with the descriptors of a link, a board, any frames and any arena: make me a process.

    With a setup that has no plan yet, that process is a loader.
    """

    setup: Setup | None = None  # The gateway's process belongs to no cast.


class Born(Message, frozen=True):
    """A forked process to supervisor, once it is the supervisor's child."""

    pid: int


class Ready(Message, frozen=True):
    """Understudy to supervisor when it can fork; a forked process when it can take its cue at this address."""

    address: str = ""


class Refused(Message, frozen=True):
    """In place of any other answer: why a child can't start, or why the supervisor won't do as it was asked."""

    reason: str


class Ping(Message, frozen=True):
    """Supervisor to a process whose progress counter stands still. Handling it moves the counter."""


class Taps(Message, frozen=True):
    """Supervisor to every process: copy what you send to these addresses."""

    addresses: tuple[str, ...]


class Tap(Message, frozen=True):
    """`greenroom tap` to supervisor: have the actors copy to this address for as long as I stay connected."""

    address: str
    model: str | None = None  # None is all.
    replica: int | None = None


class Tapped(Message, frozen=True):
    """A process to a tap: a message that it has sent."""

    time_ns: int
    sender: str
    receiver: str
    message: Raw
    model: str = ""
    replica: int | None = None


class Inspect(Message, frozen=True):
    """`greenroom inspect` to supervisor, and on to the actor, which sends its Snapshot to this address."""

    actor: Actor
    address: str
    model: str | None = None
    replica: int | None = None


class Snapshot(Message, frozen=True):
    """All that a core remembers. Each journal segment starts with one."""

    epoch: int
    roster: Roster
    state: Raw


class ListProcesses(Message, frozen=True):
    """`greenroom ps` to supervisor."""


class ProcessRow(Value, frozen=True, omit_defaults=False):
    actor: str
    pid: int
    epoch: int | None = None
    restarts: int | None = None
    queue_depth: int | None = None
    implementation: str | None = None
    model: str | None = None  # Only if the server has several.
    replica: int | None = None  # Only if its model has, or has had, several.
    role: str | None = None  # Only if its model's replicas have roles.
    rank: int | None = None  # Only if its cast has several executors.


class Processes(Message, frozen=True):
    """Supervisor to `greenroom ps`."""

    url: str
    rows: tuple[ProcessRow, ...]
    bill: Bill
    placed: tuple[Placement, ...] = ()  # Replicas on other machines.


class Swap(Message, frozen=True):
    """`greenroom swap` to supervisor. With no implementation, the present one is imported afresh."""

    actor: Actor
    implementation: str | None = None
    search_path: tuple[str, ...] = ()
    model: str | None = None
    replica: int | None = None  # None is each in turn.


class Scale(Message, frozen=True):
    """`greenroom scale` to supervisor: start or drain replicas until the model has so many."""

    replicas: int
    model: str | None = None


class Roll(Message, frozen=True):
    """`greenroom roll` to supervisor: replace each replica in turn with one that imports its code afresh."""

    model: str | None = None


class Keep(Message, frozen=True):
    """Any process to supervisor, with each file's descriptor: store these, and hold them while I stay connected."""

    digest: str
    names: tuple[str, ...]


class Done(Message, frozen=True):
    """Supervisor to whoever gave it a command: it is as you asked."""

    note: str = ""
