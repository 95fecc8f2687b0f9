import pytest
import torch

from greenroom.kernels.operations.latent import LatentPages, rows_per_head
from greenroom.kernels.reference import latent as reference
from greenroom.kernels.step import Chunk
from greenroom.kernels.triton.chips import INTERPRETED
from greenroom.messages.model import PAGE_TOKENS, pages_for
from tests.kernels.triton.programs import assert_close, computed, packed, placed, program, run, same_bits

SCALE = 0.3
ROWS = 3 if INTERPRETED else 200  # A step of so many is not split, and a step of one is.


class Sequence:
    """One whose earlier tokens are already in shuffled pages, with NaN in every other slot."""

    def __init__(self, dtype, heads, rank, rotary_dim, start):
        self.start, tokens = start, start + ROWS
        self.queries = [torch.randn(ROWS, heads * width).to(dtype) for width in (rank, rotary_dim)]
        self.history = [torch.randn(tokens, width).to(dtype) for width in (rank, rotary_dim)]
        self.table = torch.randperm(pages_for(tokens) + 2)[2:]
        parts = [
            torch.full((len(self.table) + 2, PAGE_TOKENS, x.shape[1]), torch.nan, dtype=dtype) for x in self.history
        ]
        old = torch.arange(self.start)
        for part, x in zip(parts, self.history, strict=True):
            part[self.table[old // PAGE_TOKENS], old % PAGE_TOKENS] = x[old]
        self.cache = LatentPages(torch.cat([part.flatten(1) for part in parts], 1), 0, rank, rotary_dim)

    def attended(self, *steps):
        """Each step is the lengths of its chunks."""
        inputs = *self.queries, *(x[self.start :] for x in self.history)
        rows = [placed(x.new_zeros(ROWS, x.shape[1])) for x in inputs]
        ops, cache = program(ROWS, inputs[0].dtype, positions=9000), self.cache._replace(data=placed(self.cache.data))
        ops.latent.store(*rows[2:], cache)
        out = ops.latent.attend(*rows[:2], cache, SCALE)
        results, done = [], 0
        for lengths in steps:
            count = sum(lengths)
            for row, x in zip(rows, inputs, strict=True):
                row[:count] = x[done : done + count]
            starts = (self.start + done + sum(lengths[:index]) for index in range(len(lengths)))
            run(ops, [Chunk([0] * n, at, [self.table.tolist()], None) for at, n in zip(starts, lengths, strict=True)])
            results.append(out[:count].to("cpu", copy=True))
            done += count
        return torch.cat(results)


@pytest.mark.parametrize(("heads", "rank", "rotary_dim", "start"), [(3, 19, 6, 255), (17, 32, 16, 15)])
def test_latent_attention_matches_the_reference_with_the_same_bits_in_any_step(dtype, heads, rank, rotary_dim, start):
    sequence = Sequence(dtype, heads, rank, rotary_dim, start)
    whole = sequence.attended([ROWS])
    assert_close(whole, reference.attend(*sequence.queries, *sequence.history, SCALE), roundings=4)
    assert same_bits(sequence.attended([1], [1, 1]), whole[:3])


def test_a_strand_takes_up_a_second_span_whether_or_not_the_step_is_split():
    sequence = Sequence(torch.float32, 2, 16, 2, start=8192 + 300)
    expected = reference.attend(*sequence.queries, *sequence.history, SCALE)
    whole = sequence.attended([ROWS])
    assert_close(whole, expected, roundings=4)
    assert same_bits(sequence.attended([1]), whole[:1])


def test_a_later_latent_of_nan_spoils_no_earlier_token():
    sequence = Sequence(torch.float32, 2, 16, 2, start=17)
    clean = sequence.attended([ROWS])
    sequence.history[0][-1] = torch.nan
    spoiled = sequence.attended([ROWS])
    assert same_bits(spoiled[:-1], clean[:-1])
    assert spoiled[-1].isnan().all()


def test_each_head_is_projected_by_its_own_matrix_with_the_same_bits_in_any_step(dtype):
    x, weights = torch.randn(67, 3 * 70).to(dtype), torch.randn(3, 67, 70).to(dtype)
    stacked = packed(torch.nn.functional.pad(weights, (0, 0, 0, rows_per_head(67) - 67)).flatten(0, 1))
    out = computed(67, lambda ops: ops.latent.project_heads(placed(x), stacked, 67), dtype)
    assert_close(out, reference.project_heads(x, weights))
    assert same_bits(computed(1, lambda ops: ops.latent.project_heads(placed(x[66:]), stacked, 67), dtype), out[66:])
