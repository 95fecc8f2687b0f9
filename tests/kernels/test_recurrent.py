import pytest
import torch

from greenroom.kernels.operations.recurrent import StateSlots
from greenroom.kernels.step import Chunk
from tests.kernels.programs import program, same_bits
from tests.kernels.recurrences import (
    Bench,
    Piece,
    assert_close,
    convolution,
    delta_rule,
    grouped_scan,
    selective_scan,
)

# Each has whole strips and a ragged one, on every path.
RECURRENCES = {
    "convolution": lambda: convolution(261, taps=4),
    "convolution without bias": lambda: convolution(5, taps=2, biased=False),
    "selective scan": lambda: selective_scan(261, key_dim=7),
    "grouped scan": lambda: grouped_scan(heads=18, groups=3, key_dim=13, value_dim=70),
    "grouped scan with clamped steps": lambda: grouped_scan(2, 1, 16, 64, step_range=(0.3, 1.1)),
    "delta rule": lambda: delta_rule(heads=18, groups=9, key_dim=21, value_dim=70),
}


@pytest.fixture(params=RECURRENCES)
def recurrence(request, seeded):
    return RECURRENCES[request.param]()


def test_a_recurrence_agrees_with_its_reference(path, recurrence):
    rows = recurrence.rows(40)
    (result,) = Bench(recurrence, program(path, 40), 40).step(Piece(rows, 0, 40, 2, 2))
    assert_close(result, recurrence.expected(rows))


def test_inputs_far_from_zero_overflow_nothing(path, recurrence):
    rows = 60 * recurrence.rows(10)
    rows[3] = 0
    (result,) = Bench(recurrence, program(path, 10), 10).step(Piece(rows, 0, 10, 0, 0))
    assert_close(result, recurrence.expected(rows))


@pytest.mark.parametrize("threads", [1, 3])
def test_bits_depend_on_neither_chunks_nor_neighbours_nor_threads(path, recurrence, threads):
    rows, other = recurrence.rows(24), recurrence.rows(24)
    alone = Bench(recurrence, program(path, 24), 24)
    (whole,) = alone.step(Piece(rows, 0, 24, 0, 0))
    other[1] = torch.nan
    bench, pieces = Bench(recurrence, program(path, 48, threads), 48), []
    for start, end in [(0, 1), (1, 2), (2, 4), (4, 15), (15, 16), (16, 24)]:
        pieces.append(bench.step(Piece(other, start, end, 3, 3), Piece(rows, start, end, 1, 1))[1])
    assert same_bits(torch.cat(pieces), whole)
    assert same_bits(bench.slots[1], alone.slots[0])


def test_sequences_go_on_from_a_checkpoint_and_leave_it_as_it_was(path, recurrence):
    rows = recurrence.rows(24)
    bench = Bench(recurrence, program(path, 24), 24)
    (whole,) = bench.step(Piece(rows, 0, 24, 0, 0))
    bench.step(Piece(rows, 0, 16, 0, 1))
    checkpoint = bench.slots[1].clone()
    long, short = bench.step(Piece(rows, 16, 24, 1, 2), Piece(rows, 16, 17, 1, 3))
    (rest,) = bench.step(Piece(rows, 17, 24, 3, 3))
    assert same_bits(long, whole[16:]) and same_bits(torch.cat([short, rest]), whole[16:])
    assert same_bits(bench.slots[1], checkpoint)
    assert same_bits(bench.slots[2], bench.slots[0]) and same_bits(bench.slots[3], bench.slots[0])


def test_slots_of_the_wrong_size_or_number_are_refused(recurrence):
    with pytest.raises(ValueError, match=f"must hold {recurrence.state_elements} contiguous"):
        Bench(recurrence._replace(state_elements=recurrence.state_elements - 1), program("portable", 2), 2)
    bench = Bench(recurrence, program("portable", 2), 2, slots=4)
    with pytest.raises(ValueError, match="4 is outside 0 to 3"):
        bench.ops.run([Chunk([0], 0, [(0, 4)], None)])


def test_shapes_that_the_kernels_would_overrun_are_refused():
    ops = program("portable", 2)
    with pytest.raises(ValueError, match="2 to 16 taps, not 17"):
        ops.recurrent.convolve(torch.zeros(2, 3), torch.zeros(51), None, StateSlots(torch.zeros(1, 48), 0))
    with pytest.raises(ValueError, match="divide evenly"):
        Bench(delta_rule(heads=3, groups=2, key_dim=4, value_dim=4), ops, 2)
