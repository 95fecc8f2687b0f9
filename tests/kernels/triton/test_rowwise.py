from typing import get_args

import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.operations import Activation
from greenroom.kernels.step import Chunk
from greenroom.messages.sampling import Sampling
from tests.kernels.triton.programs import assert_close, computed, packed, placed, program, run, same_bits

ROWS = 11


def random(width, dtype, rows=ROWS):
    return (3 * torch.randn(rows, width)).to(dtype)


def test_embeddings_match_the_reference(dtype):
    table, ops = random(1030, dtype, 40), program(ROWS, dtype)
    by_token, by_position = ops.embed(packed(table), 2.5), ops.embed_positions(packed(table))
    run(ops, [Chunk([39, 0, 7], 20, [], None), Chunk([7], 3, [], None)])
    assert_close(by_token[:4], 2.5 * reference.embed(table, torch.tensor([39, 0, 7, 7])))
    assert same_bits(by_position[:4], table[[20, 21, 22, 3]])


@pytest.mark.parametrize(
    ("width", "span", "weights"), [(1, None, 1), (1100, None, 1100), (54, 18, 18), (54, 18, 54), (54, 18, 0)]
)
def test_rms_norm_matches_the_reference(dtype, width, span, weights):
    x, before, weight = random(width, dtype), random(width, dtype), torch.randn(weights) if weights else None
    expected = reference.rms_norm(x.float(), weight, 0.1, span)
    assert_close(computed(ROWS, lambda ops: ops.rms_norm(placed(x), weight, 0.1, span=span), dtype), expected)
    added = computed(ROWS, lambda ops: ops.rms_norm(placed(x), weight, 0.1, span=span, add_to=placed(before)), dtype)
    assert_close(added, before + expected)


@pytest.mark.parametrize("biased", [False, True])
def test_layer_norm_matches_the_reference(dtype, biased):
    x, weight, bias = random(75, dtype) + 5, torch.randn(75), torch.randn(75) if biased else None
    out = computed(ROWS, lambda ops: ops.layer_norm(placed(x), weight, bias, 1e-5), dtype)
    assert_close(out, reference.layer_norm(x.float(), weight, bias, 1e-5))


@pytest.mark.parametrize("kind", get_args(Activation))
def test_activations_match_the_reference(dtype, kind):
    both = random(150, dtype)
    gate, up = both.chunk(2, 1)
    assert_close(computed(ROWS, lambda ops: ops.activate(placed(gate), kind), dtype), reference.activate(gate, kind))
    gated = computed(ROWS, lambda ops: ops.activate(placed(both)[:, :75], kind, placed(both)[:, 75:]), dtype)
    assert_close(gated, reference.activate(gate, kind, up))


@pytest.mark.parametrize("kind", get_args(Activation))
def test_activations_keep_a_nan_and_make_none(kind):
    x = torch.tensor([[torch.nan, -1e18, -200, 0, 200, 1e18]])
    out = computed(1, lambda ops: ops.activate(placed(x), kind))
    torch.testing.assert_close(out, reference.activate(x, kind), equal_nan=True)


@pytest.mark.parametrize("shape", [(), (1,), (75,), (ROWS, 1), (ROWS, 75)], ids=str)
def test_add_and_multiply_broadcast(dtype, shape):
    x, y = random(75, dtype), torch.randn(shape).to(dtype if len(shape) == 2 else torch.float32)
    operand = placed(y) if shape else y.item()
    assert_close(computed(ROWS, lambda ops: ops.add(placed(x), operand), dtype), x.float() + y)
    assert_close(computed(ROWS, lambda ops: ops.multiply(placed(x), operand), dtype), x.float() * y)


def test_scale_by_position_matches_the_reference(dtype):
    x = random(20, dtype)
    out = computed(ROWS, lambda ops: ops.scale_by_position(placed(x), 4, 0.7), dtype, start=2)
    assert_close(out, reference.scale_by_position(x.float(), torch.arange(2, 2 + ROWS), 4, 0.7))


@pytest.mark.parametrize(("head_dim", "turns"), [(2, 1), (18, 9), (80, 10)])
def test_rope_matches_the_reference_in_each_regime(dtype, head_dim, turns):
    x, frequencies, ops = random(3 * head_dim, dtype), torch.rand(2, turns), program(ROWS, dtype, positions=1 << 17)
    ops.rope(rotated := placed(x), ops.rope_angles(frequencies, 1.2), head_dim)
    run(ops, [Chunk([0] * 4, 130_000, [], None, regime=1), Chunk([0] * 5, 0, [], None)])
    first = reference.rope_angles(frequencies[1], torch.arange(130_000, 130_004), 1.2)
    angles = torch.cat([first, reference.rope_angles(frequencies[0], torch.arange(5), 1.2)])
    assert_close(rotated[:9], reference.rope(x[:9].float(), angles, head_dim))
    assert same_bits(rotated[9:], x[9:])


def test_keep_sampled_takes_the_rows_with_targets_and_the_last(dtype):
    x, ops = random(20, dtype), program(ROWS, dtype)
    kept = ops.keep_sampled(placed(x))
    scored = Chunk([0] * 4, 0, [], Sampling(), targets=[0, 0])
    run(ops, [Chunk([0] * 2, 0, [], None), scored, Chunk([0] * 3, 0, [], Sampling())])
    assert same_bits(kept[:4], x[[2, 3, 5, 8]])


@pytest.mark.parametrize("width", [24, 1100])
def test_a_row_has_the_same_bits_wherever_it_lies(width):
    x, weight = random(width, torch.float32), torch.randn(width)

    def results(rows):
        def record(ops):
            normed = ops.layer_norm(ops.rms_norm(placed(rows), weight, 1e-6), weight, weight, 1e-6)
            return ops.activate(normed, "gelu_tanh", normed)

        return computed(len(rows), record)

    whole = results(x)
    assert same_bits(results(x[7:8]), whole[7:8])
    assert same_bits(results(x[2:]), whole[2:])


def test_concatenate_copies_its_parts_side_by_side(dtype):
    parts = [random(width, dtype) for width in (7, 19)]
    out = computed(ROWS, lambda ops: ops.concatenate([placed(part) for part in parts]), dtype)
    assert same_bits(out, torch.cat(parts, 1))
