"""Which part of a model one rank holds.

Every rank builds the whole model, so all agree on its cache groups, codings and adapters' names. Only what a rank holds
takes room.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Self

from greenroom.messages.layout import MAX_RANKS, Rank
from greenroom.models.errors import ModelError


class Cut(int):
    """A whole size, of which each slice has a part. Arithmetic on it gives a plain number, which nothing cuts."""

    runs: tuple[range, ...]  # This slice's part.
    widths: tuple[int, ...]  # The size of each slice's. There is only one if all have the whole.

    def __new__(cls, size: int, runs: Iterable[range], widths: Iterable[int]) -> Self:
        cut = super().__new__(cls, size)
        cut.runs, cut.widths = tuple(runs), tuple(widths)
        return cut

    @staticmethod
    def of(size: int) -> "Cut":
        return size if isinstance(size, Cut) else Cut(size, [range(size)], [size])

    @staticmethod
    def among(runs: Sequence[range], holder: int) -> "Cut":
        return Cut(runs[-1].stop, [runs[holder]], map(len, runs))

    @staticmethod
    def joined(sizes: Iterable[int]) -> "Cut":
        """Sizes that lie end to end."""
        cuts, first = [Cut.of(size) for size in sizes], 0
        runs: list[range] = []
        for cut in cuts:
            for run in cut.runs:
                touches = runs and runs[-1].stop == first + run.start
                runs.append(range(runs.pop().start if touches else first + run.start, first + run.stop))
            first += cut
        slices = range(max((len(cut.widths) for cut in cuts), default=1))
        return Cut(first, runs, (sum(cut.widths[n % len(cut.widths)] for cut in cuts) for n in slices))

    @property
    def own(self) -> range:
        """Of one that isn't joined."""
        [run] = self.runs
        return run

    @property
    def held(self) -> int:
        return sum(map(len, self.runs))

    @property
    def is_whole(self) -> bool:
        return len(self.widths) == 1

    def times(self, factor: int) -> "Cut":
        """From heads to their columns, say."""
        runs = (range(run.start * factor, run.stop * factor) for run in self.runs)
        return Cut(self * factor, runs, (width * factor for width in self.widths))


class Share:
    """Layers ask it for their cuts as they are built. A size that can't be cut stays whole until `check` refuses it."""

    def __init__(self, rank: Rank = Rank()) -> None:  # noqa: B008
        self.rank, self.layout = rank, rank.layout
        self.is_first, self.is_last = rank.stage == 0, rank.stage == rank.layout.pipeline - 1
        self.holds = True
        self._has_experts = self._has_stages = False
        self._rules: dict[str, Callable[[int], bool]] = {}  # For each size in words, whether so many slices fit it.

    @contextmanager
    def holding(self, held: bool) -> Iterator[None]:
        """What is declared within takes room only if `held`."""
        before, self.holds = self.holds, self.holds and held
        try:
            yield
        finally:
            self.holds = before

    def cut(self, size: int, what: str) -> Cut:
        """As evenly as it goes."""
        slices = self._slices(f"{size} {what}", lambda slices: slices <= size)
        return Cut.among(_even_runs(size, slices), self.rank.slice % slices)

    def heads(
        self, heads: int, groups: int, names: tuple[str, str] = ("attention heads", "KV heads")
    ) -> tuple[Cut, Cut]:
        """Heads, and the groups of them that share keys. Where slices outnumber the groups, several have each group."""
        if heads % groups:
            raise ModelError(f"{heads} {names[0]} can't be shared evenly among {groups} {names[1]}")

        def fits(slices: int) -> bool:
            return heads % slices == 0 and (groups % slices == 0 or slices % groups == 0)

        slices = self._slices(f"{heads} {names[0]}" + (f" and {groups} {names[1]}" if groups < heads else ""), fits)
        runs, holder, size = _even_runs(heads, slices), self.rank.slice % slices, heads // groups
        return Cut.among(runs, holder), Cut.among([range(x.start // size, -(-x.stop // size)) for x in runs], holder)

    def experts(self, count: int) -> Cut:
        """Which of a layer's experts each rank of a stage has, from the first replica's to the last's."""
        self._has_experts, layout = True, self.layout
        if not layout.whole_experts:
            return Cut.of(count)
        if (holders := layout.tensor * layout.replicas) > count:
            raise ModelError(
                f"--enable-expert-parallel can't deal {count} experts to {holders} ranks: "
                f"--tensor-parallel-size times --data-parallel-size can be at most {count}"
            )
        return Cut.among(_even_runs(count, holders), self.rank.replica * layout.tensor + self.rank.slice)

    def layers(self, count: int, together: int = 1) -> range:
        """This stage's. The last stage has at least the last `together`, and else the fewest, as it has the head."""
        self._has_stages, stages, most = True, self.layout.pipeline, count - together + 1
        if stages > most:
            why = f", of which the last {together} share their KV" if together > 1 else ""
            raise ModelError(
                f"--pipeline-parallel-size {stages} doesn't divide the model's {count} layers{why}: "
                f"it can be at most {most}"
            )
        first_of_last = count - max(together, count // stages)
        return range(first_of_last, count) if self.is_last else _even_runs(first_of_last, stages - 1)[self.rank.stage]

    def check(self, model: str) -> None:
        """Once the model is built."""
        layout, rules = self.layout, self._rules
        if layout.tensor > 1 and not rules:
            raise ModelError(f"--tensor-parallel-size is not supported for {model}")
        if layout.pipeline > 1 and not self._has_stages:
            raise ModelError(f"--pipeline-parallel-size is not supported for {model}")
        if broken := next((what for what, fits in rules.items() if not fits(layout.tensor)), None):
            sizes = [str(size) for size in range(1, MAX_RANKS + 1) if all(fits(size) for fits in rules.values())]
            raise ModelError(
                f"--tensor-parallel-size {layout.tensor} doesn't divide the model's {broken}: "
                f"the sizes that divide it are {', '.join(sizes)}"
            )
        if layout.whole_experts and not self._has_experts:
            raise ModelError(f"--enable-expert-parallel needs a mixture of experts, and {model} has none")

    def _slices(self, what: str, fits: Callable[[int], bool]) -> int:
        self._rules[what] = fits
        return self.layout.tensor if fits(self.layout.tensor) else 1


def _even_runs(size: int, count: int) -> list[range]:
    """The longer ones come first."""
    each, spare = divmod(size, count)
    return [range(*ends) for ends in pairwise(index * each + min(index, spare) for index in range(count + 1))]
