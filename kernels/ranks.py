"""The operations of kernels/operations/ranks.py, as a device's own kernels with exchanges between them.

An exchange is a function that a program calls at its place in each pass. It moves bits with torch, and computes none.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.checks import require
from greenroom.kernels.circle import Circle
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations import Operations, PackedMatrix
from greenroom.kernels.operations.experts import Choices, ExpertMlps
from greenroom.kernels.operations.ranks import RankOperations
from greenroom.kernels.peers import Peers
from greenroom.messages.layout import Layout

Exchange = Callable[[int], None]  # It is told how many rows to move, which is at least one.

NOBODY = -1  # In place of an expert, or of a circle's member.


class Batch(NamedTuple):
    """What experts work on: this rank's rows, or every replica's in turn, each padded to the same number."""

    x: Tensor
    choices: Choices  # Among the experts that this rank has. Any other choice is `NOBODY`.
    like: Tensor  # Activations with this rank's own rows.
    pooled_rows: Tensor | None = None  # One int32, if it holds every replica's.


class Ranks(RankOperations, ABC):
    def __init__(self, ops: Operations, limits: StepLimits, peers: Peers | None) -> None:
        self._ops = ops
        self._limits = limits
        self.peers = peers or Peers()
        self.has_peers = self.peers.rank.layout != Layout()
        self.sends = False
        self.pools = self.peers.replicas.size > 1  # Then each pass begins by agreeing on its size with the others.

    def own(self, whole: Tensor, widths: Sequence[int]) -> Tensor:
        return whole if len(widths) == 1 else whole.split_with_sizes(list(widths), dim=1)[self.peers.slices.index]

    def gather(self, part: Tensor, widths: Sequence[int], *, into: Tensor | None = None) -> Tensor:
        if len(widths) == 1:
            return part
        whole = self._new(part, sum(widths)) if into is None else into
        self._record(part, self._gathering(part, whole, widths))
        return whole

    def embed(self, table: PackedMatrix, entries: Sequence[int], scale: float = 1.0) -> Tensor:
        if len(entries) == 1:
            return self._ops.embed(table, scale)
        self._check_share(table.outputs, entries)
        self._limits.vocab_size = min(self._limits.vocab_size, sum(entries))
        slices, starts = self.peers.slices, [0, *accumulate(entries)]
        out = self._embed_own(table, starts[slices.index], scale)
        rows, ends = self._unleased(out), torch.tensor(starts[1:], dtype=torch.int32, device=out.device)

        def fetch(count: int) -> None:
            self._share_rows(slices, rows[:count], torch.bucketize(self._tokens(count), ends, right=True))

        self._record(out, fetch)
        return out

    def sample(
        self,
        x: Tensor,
        head: PackedMatrix,
        entries: Sequence[int],
        bias: Tensor | None = None,
        softcap: float | None = None,
    ) -> None:
        if len(entries) == 1:
            return self._ops.sample(x, head, bias, softcap)
        self._check_share(head.outputs, entries)
        self._limits.vocab_size = min(self._limits.vocab_size, sum(entries))
        return self._sample_sliced(x, head, entries, bias, softcap)

    def send(self, x: Tensor) -> None:
        stages, rows = self.peers.stages, self._unleased(x)
        require(stages.index + 1 < stages.size, "the last stage has nobody to send to")
        self.sends = True
        self._record(x, lambda count: stages.send(rows[:count].contiguous(), stages.index + 1))

    def receive(self, width: int) -> Tensor:
        stages, out = self.peers.stages, self._new(None, width)
        require(stages.index > 0, "the first stage has nobody to receive from")
        rows = self._unleased(out)
        self._record(out, lambda count: stages.receive(rows[:count], stages.index - 1))
        return out

    def mix_sliced(
        self,
        x: Tensor,
        choices: Choices,
        mlps: ExpertMlps,
        inner: Sequence[int],
        widths: Sequence[int],
        *,
        add_to: Tensor | None = None,
    ) -> Tensor:
        if len(widths) == 1:
            return self._ops.experts.mix(x, choices, mlps, add_to=add_to)
        index, top = self.peers.slices.index, choices.experts.shape[1]
        mlps.check(choices.among, own_inner=inner[index], own_outputs=widths[index])
        require(x.shape[1] == mlps.gate_and_up.inputs == sum(widths), f"expected rows of {sum(widths)}")

        def complete(part: Tensor) -> Tensor:
            whole = self._scratch((len(part), mlps.down.inputs), part.dtype)
            gather = self._gathering(part, whole, inner)
            self._record(x, lambda count: gather(count * top))
            return whole

        results = self._run_experts(Batch(x, choices, x), mlps, complete)
        out = self._new(x, sum(widths)) if add_to is None else add_to
        own = self.own(out, widths)
        self._add_results(results, top, own, add=add_to is not None)
        return self.gather(own, widths, into=out)

    def mix_dealt(
        self, x: Tensor, choices: Choices, mlps: ExpertMlps, counts: Sequence[int], *, add_to: Tensor | None = None
    ) -> Tensor:
        if len(counts) == 1:
            return self._ops.experts.mix(x, choices, mlps, add_to=add_to)
        slices, replicas, top = self.peers.slices, self.peers.replicas, choices.experts.shape[1]
        dealt = len(counts) == slices.size * replicas.size and sum(counts) == choices.among
        require(dealt, f"{choices.among} experts must be dealt to all the slices of all the replicas")
        deal = _Deal.of(counts, self.peers, x.device)
        mlps.check(deal.held)
        require(x.shape[1] == mlps.gate_and_up.inputs, f"expected rows of {mlps.gate_and_up.inputs}")
        self._blank_padding(choices.experts)
        if self.pools:
            results = self._visit_replicas(x, choices, mlps, deal)
        else:
            results = self._visit(Batch(x, choices, x), mlps, deal)
        if slices.size > 1:
            rows, experts = self._unleased(results), self._unleased(choices.experts).view(-1)
            self._record(x, lambda n: self._share_rows(slices, rows[: n * top], deal.slices[experts[: n * top]]))
        out = self._new(x, x.shape[1]) if add_to is None else add_to
        self._add_results(results, top, out, add=add_to is not None)
        return out

    def _blank_padding(self, experts: Tensor) -> None:
        """An exchange may cover more rows than the pass has. Those choose nobody."""
        chosen, rows = self._unleased(experts), self._counter(experts)
        numbers = torch.arange(len(experts), device=experts.device)[:, None]

        def blank(count: int) -> None:
            chosen[:count].masked_fill_(numbers[:count] >= rows, NOBODY)

        self._record(experts, blank, pooled=self.pools)

    def _visit(self, batch: Batch, mlps: ExpertMlps, deal: "_Deal") -> Tensor:
        """The results of the choices that fall to this rank. The batch's are still among all the experts."""
        numbers = self._scratch(batch.choices.experts.shape, torch.int32)
        chosen, own = self._unleased(batch.choices.experts), self._unleased(numbers)
        copies = self.peers.replicas.size

        def renumber(count: int) -> None:
            own[: count * copies] = deal.numbers[chosen[: count * copies]]

        self._record(batch.like, renumber, pooled=self.pools)
        batch = batch._replace(choices=Choices(numbers, batch.choices.weights, deal.held))
        return self._run_experts(batch, mlps, lambda gated: gated)

    def _visit_replicas(self, x: Tensor, choices: Choices, mlps: ExpertMlps, deal: "_Deal") -> Tensor:
        """The results of those of this replica's choices that fall to this slice, in any replica."""
        replicas, top = self.peers.replicas, choices.experts.shape[1]
        pool = self._pool(x, choices)
        results = self._visit(pool, mlps, deal)
        out = self._scratch((self._limits.tokens * top, x.shape[1]), results.dtype)
        everyone, own, experts = map(self._unleased, (results, out, pool.choices.experts))

        def hand_back(count: int) -> None:
            owners = deal.replicas[experts[: replicas.size * count]].view(replicas.size, -1)
            self._return_rows(replicas, everyone[: owners.numel()], owners, own[: count * top])

        self._record(x, hand_back, pooled=True)
        return out

    def _pool(self, x: Tensor, choices: Choices) -> Batch:
        replicas, room = self.peers.replicas, self._limits.tokens
        leased = x, choices.experts, choices.weights
        pooled = [self._scratch((replicas.size * room, part.shape[1]), part.dtype) for part in leased]
        parts, wholes = ([self._unleased(each).view(torch.uint8) for each in group] for group in (leased, pooled))
        widths = [part.shape[1] for part in parts]
        leases = [self._scratch((rows, sum(widths)), torch.uint8) for rows in (room, replicas.size * room)]
        own, everyone = map(self._unleased, leases)

        def pool(count: int) -> None:
            total = replicas.size * count
            torch.cat([part[:count] for part in parts], dim=1, out=own[:count])
            replicas.gather(own[:count], everyone[:total])
            for whole, columns in zip(wholes, everyone[:total].split_with_sizes(widths, dim=1), strict=True):
                whole[:total] = columns

        self._record(x, pool, pooled=True)
        return Batch(pooled[0], Choices(pooled[1], pooled[2], choices.among), x, self._pooled_counter(x))

    def _gathering(self, part: Tensor, whole: Tensor, widths: Sequence[int]) -> Exchange:
        """Narrower parts are padded to the widest."""
        self._check_share(part.shape[1], widths)
        require(whole.shape[1] == sum(widths), f"expected rows of {sum(widths)}, not of {whole.shape[1]}")
        slices, widest = self.peers.slices, max(widths)
        lease = self._scratch((slices.size * len(part), widest), part.dtype)
        part, whole, room = map(self._unleased, (part, whole, lease))

        @lru_cache(maxsize=1)  # To make the views costs a CPU more than to move a decode's rows.
        def steps_for(count: int) -> list[Callable[[], object]]:
            parts = room[: slices.size * count].view(slices.size, count, widest)
            columns = [rows[:, :width] for rows, width in zip(parts.unbind(), widths, strict=True)]
            stage = partial(columns[slices.index].copy_, part[:count])
            return [stage, slices.gathering(parts), partial(torch.cat, columns, 1, out=whole[:count])]

        def gather(count: int) -> None:
            for step in steps_for(count):
                step()

        return gather

    def _check_share(self, width: int, widths: Sequence[int]) -> None:
        slices = self.peers.slices
        require(len(widths) == slices.size and min(widths) > 0, f"each of {slices.size} slices needs a share")
        require(width == widths[slices.index], f"this slice's share is {widths[slices.index]}, not {width}")

    @abstractmethod
    def _record(self, like: Tensor, exchange: Exchange, *, pooled: bool = False) -> None:
        """Its count covers the rows of `like`. If `pooled`, it covers those of each replica, and is the same in all."""

    @abstractmethod
    def _new(self, like: Tensor | None, width: int) -> Tensor:
        """Activations with the rows of `like`, or else with the tokens'."""

    @abstractmethod
    def _scratch(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A matrix that holds anything at first, and goes to later operations once the tensor has died."""

    @abstractmethod
    def _unleased(self, x: Tensor) -> Tensor:
        """The same elements, as a tensor that an exchange can keep without holding up their reuse."""

    @abstractmethod
    def _counter(self, like: Tensor) -> Tensor:
        """One integer, which in each pass is the true number of its rows."""

    @abstractmethod
    def _pooled_counter(self, like: Tensor) -> Tensor:
        """The same for all the replicas together, with their padding."""

    @abstractmethod
    def _tokens(self, count: int) -> Tensor:
        """For an exchange: the first token ids of its pass."""

    @abstractmethod
    def _share_rows(self, circle: Circle, rows: Tensor, owners: Tensor) -> None:
        """For an exchange: each row becomes what the member that owns it has."""

    @abstractmethod
    def _return_rows(self, circle: Circle, rows: Tensor, owners: Tensor, out: Tensor) -> None:
        """The same, where `rows` has a part for each member in turn, and `owners` is [member, row]."""

    @abstractmethod
    def _embed_own(self, table: PackedMatrix, first_token: int, scale: float) -> Tensor:
        """The rows of tokens that the table lacks hold anything."""

    @abstractmethod
    def _sample_sliced(
        self, x: Tensor, head: PackedMatrix, entries: Sequence[int], bias: Tensor | None, softcap: float | None
    ) -> None: ...

    @abstractmethod
    def _run_experts(self, batch: Batch, mlps: ExpertMlps, complete: Callable[[Tensor], Tensor]) -> Tensor:
        """The weighted result of each choice. `complete` makes the down projection's input of what the gate gave."""

    @abstractmethod
    def _add_results(self, results: Tensor, top: int, out: Tensor, *, add: bool) -> None:
        """Adds up each row's, just as `mix` does."""


class _Deal(NamedTuple):
    """Who has each expert, as tables whose last entry is for `NOBODY`."""

    held: int  # How many this rank has.
    numbers: Tensor  # Among those.
    slices: Tensor
    replicas: Tensor  # `NOBODY` for the experts of other slices than this one.

    @staticmethod
    def of(counts: Sequence[int], peers: Peers, place: torch.device) -> "_Deal":
        own_slice, slices = peers.slices.index, peers.slices.size
        own = peers.replicas.index * slices + own_slice
        experts = [(holder, number) for holder, count in enumerate(counts) for number in range(count)]
        tables = (
            [number if holder == own else NOBODY for holder, number in experts],
            [holder % slices for holder, _ in experts],
            [holder // slices if holder % slices == own_slice else NOBODY for holder, _ in experts],
        )
        return _Deal(counts[own], *(torch.tensor([*x, NOBODY], dtype=torch.int32, device=place) for x in tables))
