"""The recurrent operations with random arguments, and a way to run pieces of sequences, for every device's tests."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from greenroom.kernels.operations.recurrent import Decay, StateSlots
from greenroom.kernels.reference import recurrent as reference
from greenroom.kernels.step import Chunk


class Recurrence(NamedTuple):
    name: str
    widths: list[int]  # Of its activations, which are cut from one tensor.
    arguments: Callable  # From those, all that come before the state.
    state_elements: int
    options: dict

    def rows(self, count):
        return 2 * torch.randn(count, sum(self.widths))

    def expected(self, rows):
        return getattr(reference, self.name)(*self.arguments(*rows.split(self.widths, 1)), **self.options)


def convolution(width, taps, biased=True):
    weight, bias = torch.randn(taps * width), torch.randn(width) if biased else None
    return Recurrence("convolve", [width], lambda x: (x, weight, bias), (taps - 1) * width, {})


def selective_scan(width, key_dim):
    vectors = torch.randn(key_dim * width) - 2, torch.randn(width)
    return Recurrence(
        "selective_scan", [width, width, key_dim, key_dim], lambda *x: (*x, *vectors), key_dim * width, {}
    )


def grouped_scan(heads, groups, key_dim, value_dim, step_range=(0.0, torch.inf)):
    decay, skip = Decay(torch.randn(heads) - 2, torch.randn(heads)), torch.randn(heads)
    widths = [heads * value_dim, heads, groups * key_dim, groups * key_dim]
    options = {"groups": groups, "step_range": step_range}
    return Recurrence("grouped_scan", widths, lambda *x: (*x, decay, skip), widths[0] * key_dim, options)


def delta_rule(heads, groups, key_dim, value_dim):
    decay = Decay(torch.randn(heads) - 2, torch.randn(heads))
    widths = [heads * value_dim, heads, groups * key_dim, groups * key_dim, heads]
    return Recurrence("delta_rule", widths, lambda *x: (*x[:4], decay, x[4]), widths[0] * key_dim, {"groups": groups})


class Piece(NamedTuple):
    """Rows `start` to `end` of a sequence."""

    sequence: Tensor
    start: int
    end: int
    source: int
    target: int


class Bench:
    """One recurrence on a program. Its slots start as NaN, and each has a margin that nothing may write to."""

    def __init__(self, recurrence, ops, rows, slots=4, device="cpu", dtype=torch.float32):
        self.ops = ops
        self.inputs = torch.zeros(rows, sum(recurrence.widths), device=device, dtype=dtype)
        self.pool = torch.full((slots, recurrence.state_elements + 16), torch.nan, device=device)
        self.slots = self.pool[:, :-16]
        arguments = recurrence.arguments(*self.inputs.split(recurrence.widths, 1))
        record = getattr(ops.recurrent, recurrence.name)
        self.out = record(*arguments, StateSlots(self.slots, 0), **recurrence.options)

    def run(self, chunks):
        self.ops.run(chunks)

    def step(self, *pieces):
        """The result for each piece."""
        rows = [piece.sequence[piece.start : piece.end] for piece in pieces]
        counts = [len(part) for part in rows]
        self.inputs.fill_(torch.nan)[: sum(counts)] = torch.cat(rows)
        self.run([Chunk([0] * (end - start), start, [slots], None) for _, start, end, *slots in pieces])
        assert self.pool[:, -16:].isnan().all()
        return self.out[: sum(counts)].to("cpu", copy=True).split(counts)


def assert_close(actual, expected):
    """Sums that cancel are only as exact as their terms, so the tolerance follows the largest result."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-6 * expected.abs().max().item())
