"""Where a format looks for one matrix."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import torch

from greenroom.kernels.operations.codes import GROUP_UNIT
from greenroom.models.errors import ModelError
from greenroom.models.quantized.matrices import SCALE_TYPES
from greenroom.models.quantized.tables import Table, count_words
from greenroom.models.shards import Shards


@dataclass(frozen=True)
class Site:
    """The tensors' shapes decide how a matrix is coded, among the ways that the config declares.

    So no pattern of names in a config need be matched as its writer matched it, and a wrong guess can't pass unseen.
    """

    shards: Shards
    name: str  # Of the tensor that holds it when it isn't quantized.
    outputs: int
    inputs: int
    transposed: bool  # Whether that tensor is [input, output].
    experts: int | None = None  # How many that tensor holds, if it is fused.
    expert: int = 0

    @property
    def module(self) -> str:
        return module_of(self.name)

    def dtype(self, name: str) -> str | None:
        tensor = self.shards.look_up(name)
        return tensor.dtype if tensor else None

    def shape(self, name: str) -> tuple[int, ...]:
        """Of this expert's slice, if it is fused."""
        shape = self.shards.get(name).shape
        return shape[1:] if self.experts else shape

    def table(self, name: str, rows: int, columns: int, *dtypes: str, transposed: bool | None = None) -> Table:
        """`rows` run along the outputs. By default it is stored the same way round as the plain tensor."""
        transposed = self.transposed if transposed is None else transposed
        shape = (columns, rows) if transposed else (rows, columns)
        return replace(self.flattened(name, shape, shape, dtypes), transposed=transposed)

    def flattened(self, name: str, stored: tuple[int, ...], shape: tuple[int, int], dtypes: Collection[str]) -> Table:
        tensor = self.shards.find(name, (self.experts, *stored) if self.experts else stored, dtypes)
        return Table(name, tensor, shape, self.expert)

    def scales(self, name: str, sizes: Iterable[int], block_rows: Iterable[int] = ()) -> tuple[Table, int]:
        """One for the whole matrix, or for each output, group or block. Returns the size of a group too."""
        whole, stored = self.shards.get(name).shape, self.shape(name)
        count = math.prod(stored)
        if math.prod(whole) == 1:
            table = Table(name, self.shards.find(name, whole, SCALE_TYPES), (1, 1))
        elif len(stored) < 2 or (self.transposed and count == self.outputs and 1 in stored):
            table = self.flattened(name, stored, (count, 1), SCALE_TYPES)
        else:  # ModelOpt keeps blocks as [row, 1, column, 1].
            shape = stored[0], math.prod(stored[1:])
            table = replace(self.flattened(name, stored, shape, SCALE_TYPES), transposed=self.transposed)
        rows, groups = table.shape[:: -1 if table.transposed else 1]
        halves = [self.outputs // 2] if self.experts and self.outputs % 2 == 0 else []  # A gate's and an up's.
        heights = [x for x in (1, self.outputs, *block_rows, *halves) if -(-self.outputs // x) == rows]
        if not heights:
            raise ModelError(f"{name} has the shape {list(whole)}, which doesn't fit {self.outputs} outputs")
        return replace(table, outputs_per_row=heights[0]), self.group(name, groups, sizes)

    def overall_scale(self, name: str) -> Table:
        return self.scales(name, ())[0]

    def group(self, name: str, groups: int, sizes: Iterable[int]) -> int:
        """Which of the declared sizes cuts the inputs into as many groups as the tensor `name` has."""
        fitting = {min(x, self.inputs) for x in (self.inputs, *sizes) if x > 0 and -(-self.inputs // x) == groups}
        if len(fitting) != 1:
            found = "more than one" if fitting else "no"
            raise ModelError(f"{name} has {groups} groups for {self.inputs} inputs, which fits {found} declared size")
        return check_group(fitting.pop(), self.inputs)

    def bits(self, name: str, words: int, declared: Iterable[int]) -> int:
        """Which of the declared widths packs the inputs into so many words."""
        for bits in sorted(declared):
            if count_words(self.inputs, bits) == words:
                return bits
        raise ModelError(f"{name} has {words} words for {self.inputs} inputs, which fits no declared width")

    def groups_of_inputs(self, name: str, group: int, *, required: bool) -> Table | None:
        """A g_idx, if there is one and it moves any input. compressed-tensors leaves an unused one at -1."""
        if group == self.inputs or not (required or name in self.shards):
            return None
        table = self.flattened(name, (self.inputs,), (1, self.inputs), ("I32", "I64"))
        groups = table.read().view(-1)
        in_order = torch.equal(groups, torch.arange(self.inputs, dtype=groups.dtype) // group)
        return None if in_order or groups.max() == -1 else table


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def check_group(group: int, inputs: int) -> int:
    if group != inputs and group % GROUP_UNIT:
        raise ModelError(f"a group size of {group} is not supported: it must be a multiple of {GROUP_UNIT}")
    return group
