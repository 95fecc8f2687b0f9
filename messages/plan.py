"""What follows from the operator's options, for one model on this machine."""

from msgspec.structs import replace

from greenroom.messages.base import Value
from greenroom.messages.config import EvictionPolicy
from greenroom.messages.layout import Layout
from greenroom.messages.linears import LinearLayer
from greenroom.messages.model import DeviceName, ModelInfo
from greenroom.messages.speculation import Speculation
from greenroom.messages.tiers import Tiering


class Plan(Value, frozen=True):
    """The sizes that every actor of a cast works to. It never changes while the cast lives."""

    served_name: str
    folder: str
    model: ModelInfo
    context_tokens: int
    kv_pages: int
    step_tokens: int
    step_sequences: int
    threads: int
    fingerprint: str  # Servers with the same fingerprint give the same answers.
    software_digest: str = ""  # Tells apart checkouts and libraries that have one fingerprint.
    state_slots: int = 0
    overlaps: bool = False  # The executor launches a step before it waits for the one before.
    device: DeviceName = "cpu"
    lasting_arena: bool = True  # Otherwise each executor loads the weights again, and starts with an empty cache.
    adapter_slots: int = 0
    eviction_policy: EvictionPolicy = "lru"
    retention_share: float = 0.5
    tiering: Tiering = Tiering()
    linears: tuple[LinearLayer, ...] = ()  # What adapters are checked against, if clients may load them.
    speculation: Speculation = Speculation("none")
    step_patches: int = 0  # What the tower may encode for one step, unless a single piece is larger.
    encoded_tokens: int = 0  # The size of the cache of what it has encoded.
    layout: Layout = Layout()

    @property
    def max_model_len(self) -> int:
        """The context as a client counts it."""
        return self.context_tokens - self.model.source_tokens

    @property
    def most_step_tokens(self) -> int:
        """A step may overdraw its budget to finish a span that can't be split."""
        return self.step_tokens + max(0, min(self.model.whole_tokens, self.context_tokens) - 1)

    @property
    def scratch(self) -> int:
        """How many pages and slots lie past those counted above, for a standby to warm up on."""
        return int(self.device != "cpu")

    @property
    def cache_bytes(self) -> int:
        return self.model.cache_bytes(self.kv_pages + self.scratch, self.state_slots + self.scratch)

    @property
    def draft_tokens(self) -> int:
        """The longest draft."""
        return min(self.speculation.most_tokens, self.step_tokens - 1)

    @property
    def steps_in_flight(self) -> int:
        """One for each stage, and the executor's next. With stages, one more has an answer that waits for a launch."""
        return min(2 * self.layout.pipeline, self.layout.pipeline + 2)

    @property
    def seats(self) -> int:
        """How many sequences the device remembers from one step to the next."""
        return self.step_sequences if self.overlaps else 0

    @property
    def pool_sizes(self) -> tuple[int, int]:
        """For each `Pool`."""
        return self.kv_pages, self.state_slots

    @property
    def unit_bytes(self) -> tuple[int, int]:
        """For each `Pool`."""
        return self.model.page_bytes, self.model.slot_bytes

    @property
    def frame_bytes(self) -> int:
        return self.model.cache_bytes(*self.tiering.frames)

    @property
    def shares_cache(self) -> bool:
        """Whether a process with no device can reach the pages."""
        return self.device == "cpu" and self.lasting_arena and self.layout.cast_ranks == 1

    def of_rank(self, number: int) -> "Plan":
        """With the sizes of that rank's arena. Pages and slots have the same numbers in every arena."""
        return replace(self, model=self.model.of_rank(number))
