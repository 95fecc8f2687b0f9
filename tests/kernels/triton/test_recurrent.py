import pytest
import torch

from tests.kernels.recurrences import Bench, Piece, convolution, delta_rule, grouped_scan, selective_scan
from tests.kernels.triton.programs import DEVICE, assert_close, program, run, same_bits

# Each has a whole strip of columns and a ragged one.
RECURRENCES = {
    "convolution": lambda: convolution(133, taps=4),
    "convolution without bias": lambda: convolution(5, taps=2, biased=False),
    "selective scan": lambda: selective_scan(35, key_dim=7),
    "grouped scan": lambda: grouped_scan(heads=4, groups=2, key_dim=13, value_dim=5, step_range=(0.3, 1.1)),
    "delta rule": lambda: delta_rule(heads=2, groups=1, key_dim=21, value_dim=35),
}


class TritonBench(Bench):
    def __init__(self, recurrence, dtype):
        super().__init__(recurrence, program(16, dtype), 16, device=DEVICE, dtype=dtype)

    def run(self, chunks):
        run(self.ops, chunks)


@pytest.fixture(params=RECURRENCES)
def recurrence(request, seeded):
    return RECURRENCES[request.param]()


def test_a_recurrence_agrees_with_its_reference(recurrence, dtype):
    rows = recurrence.rows(9).to(dtype)
    (result,) = TritonBench(recurrence, dtype).step(Piece(rows, 0, 9, 2, 2))
    assert_close(result, recurrence.expected(rows.float()))


def test_bits_depend_on_neither_chunks_nor_neighbours_nor_checkpoints(recurrence):
    rows, other = recurrence.rows(6), torch.full((1, sum(recurrence.widths)), torch.nan)
    bench = TritonBench(recurrence, torch.float32)
    (whole,) = bench.step(Piece(rows, 0, 6, 0, 0))
    _, first = bench.step(Piece(other, 0, 1, 3, 3), Piece(rows, 0, 2, 1, 1))
    checkpoint = bench.slots[1].clone()
    (second,) = bench.step(Piece(rows, 2, 3, 1, 2))
    (third,) = bench.step(Piece(rows, 3, 6, 2, 2))
    assert same_bits(torch.cat([first, second, third]), whole)
    assert same_bits(bench.slots[1], checkpoint) and same_bits(bench.slots[2], bench.slots[0])


def test_spare_programs_write_nothing(recurrence):
    """What the step before left of its inputs names a slot, which the empty step of a warm-up must not touch."""
    bench = TritonBench(recurrence, torch.float32)
    bench.step(Piece(recurrence.rows(1), 0, 1, 1, 1))
    bench.out.fill_(7)
    bench.pool.fill_(7)
    bench.run([])
    assert (bench.out == 7).all() and (bench.pool == 7).all()
    bench.pool.fill_(torch.nan)
    bench.step(Piece(recurrence.rows(2), 0, 2, 2, 2))
    assert (bench.out[2:] == 7).all() and bench.slots[[0, 1, 3]].isnan().all()
