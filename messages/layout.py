"""How one model is spread over devices, each of which has an executor."""

from greenroom.messages.base import Value

MAX_RANKS = 64


class Layout(Value, frozen=True):
    """A grid of ranks, which start and restart together."""

    tensor: int = 1  # Ranks that each have a slice of a layer's matrices.
    pipeline: int = 1  # Stages, each with a run of layers.
    replicas: int = 1  # Casts that attend to their own sequences, and share one set of experts.
    whole_experts: bool = False  # Each rank of a stage has some of its experts, and not a slice of each.

    @property
    def cast_ranks(self) -> int:
        return self.tensor * self.pipeline

    @property
    def ranks(self) -> int:
        return self.replicas * self.cast_ranks

    @property
    def all_ranks(self) -> list["Rank"]:
        return [rank for replica in range(self.replicas) for rank in self.ranks_of(replica)]

    def ranks_of(self, replica: int = 0) -> list["Rank"]:
        """Those of one cast. The first alone talks to its other actors."""
        return [Rank(self, replica, stage, slice_) for stage in range(self.pipeline) for slice_ in range(self.tensor)]


class Rank(Value, frozen=True):
    """One executor's place in a layout."""

    layout: Layout = Layout()
    replica: int = 0
    stage: int = 0
    slice: int = 0

    @property
    def number(self) -> int:
        """Within its cast."""
        return self.stage * self.layout.tensor + self.slice

    def __str__(self) -> str:
        return f"rank {self.number}" + f" of replica {self.replica}" * (self.layout.replicas > 1)
