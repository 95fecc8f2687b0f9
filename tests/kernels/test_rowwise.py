from typing import get_args

import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.operations import Activation
from greenroom.kernels.step import Chunk
from greenroom.messages.sampling import Sampling
from tests.kernels.programs import computed, packed, program, same_bits

WIDTHS = [1, 7, 16, 139]


@pytest.mark.parametrize("width", WIDTHS)
def test_rms_norm_matches_the_reference(path, width):
    x, weight = torch.randn(11, width) * torch.logspace(-6, 6, 11)[:, None], torch.randn(width)
    x[3] = 0
    out = computed(path, 11, lambda ops: ops.rms_norm(x, weight, 1e-5))
    torch.testing.assert_close(out, reference.rms_norm(x, weight, 1e-5), atol=0, rtol=1e-6)


@pytest.mark.parametrize("weight_size", [None, 7, 21])
def test_rms_norm_takes_spans_apart_and_adds_to_a_tensor(path, weight_size):
    x, before, weight = torch.randn(5, 21), torch.randn(5, 21), weight_size and torch.randn(weight_size)
    out = computed(path, 5, lambda ops: ops.rms_norm(x, weight, 1e-5, span=7, add_to=before.clone()))
    torch.testing.assert_close(out, before + reference.rms_norm(x, weight, 1e-5, 7), atol=1e-6, rtol=0)


@pytest.mark.parametrize("width", WIDTHS)
def test_layer_norm_matches_the_reference(path, width):
    x, weight, bias = torch.randn(11, width) + 3, torch.randn(width), torch.randn(width)
    out = computed(path, 11, lambda ops: ops.layer_norm(x, weight, bias, 1e-5))
    torch.testing.assert_close(out, reference.layer_norm(x, weight, bias, 1e-5), atol=5e-6, rtol=0)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("kind", get_args(Activation))
def test_an_activation_matches_the_reference(path, width, kind):
    gate, up = torch.randn(11, width) * torch.logspace(-3, 4, 11)[:, None], torch.randn(11, width)
    gate[0, 0] = torch.nan
    atol = 1e-6 if kind == "gelu" else 1e-7  # Its series is good to 1.5e-7 of the input.
    for times in up, None:
        out = computed(path, 11, lambda ops, times=times: ops.activate(gate, kind, times))
        torch.testing.assert_close(out, reference.activate(gate, kind, times), atol=atol, rtol=1e-6, equal_nan=True)


@pytest.mark.parametrize("kind", get_args(Activation))
def test_a_loops_tail_has_the_arithmetic_of_its_body(path, kind):
    gate, up = torch.randn(50, 1).repeat(1, 37), torch.randn(50, 1).repeat(1, 37)
    out = computed(path, 50, lambda ops: ops.activate(gate, kind, up))
    assert same_bits(out, out[:, :1].expand_as(out))


@pytest.mark.parametrize("shape", [(5, 37), (5, 1), (37,), (1,), None], ids=str)
def test_add_and_multiply_broadcast_as_torch_does(path, shape):
    x, y = torch.randn(5, 37), torch.randn(shape) if shape else 1.5
    assert same_bits(computed(path, 5, lambda ops: ops.add(x, y)), x + y)
    assert same_bits(computed(path, 5, lambda ops: ops.multiply(x, y)), x * y)


def test_rows_are_scaled_and_looked_up_by_position(path):
    x, table = torch.randn(20, 7), torch.randn(20, 7)
    out = computed(path, 20, lambda ops: ops.scale_by_position(x, 6, 0.1))
    torch.testing.assert_close(out, reference.scale_by_position(x, torch.arange(20), 6, 0.1), atol=0, rtol=1e-6)
    assert same_bits(computed(path, 20, lambda ops: ops.embed_positions(packed(table))), table)
    assert same_bits(computed(path, 1, lambda ops: ops.embed(packed(table), 1.5)), table[:1] * 1.5)


def test_rope_angles_match_the_reference_at_far_positions(path):
    frequencies, starts = 1e4 ** -torch.linspace(0, 1, 9), [0, 1000, 131_000]
    ops = program(path, 9)
    out = ops.rope_angles(frequencies)
    ops.run([Chunk([0] * 3, start, [], None) for start in starts])
    positions = torch.tensor([start + i for start in starts for i in range(3)])
    torch.testing.assert_close(out, reference.rope_angles(frequencies, positions), atol=1e-7, rtol=0)


def test_rope_turns_the_start_of_each_head_by_its_chunks_regime(path):
    frequencies, x = torch.rand(2, 5), torch.randn(2, 3 * 18)
    ops, out = program(path, 2), x.clone()
    ops.rope(out, ops.rope_angles(frequencies, 1.2), 18)
    ops.run([Chunk([0], 7, [], None, regime=regime) for regime in (0, 1)])
    angles = torch.cat([reference.rope_angles(row, torch.tensor([7]), 1.2) for row in frequencies])
    torch.testing.assert_close(out, reference.rope(x, angles, 18), atol=1e-6, rtol=0)


def test_keep_sampled_keeps_the_rows_whose_logits_are_wanted(path):
    x = torch.randn(12, 5)
    ops = program(path, 12)
    out = ops.keep_sampled(x)
    three = Chunk([0] * 3, 0, [], None)
    sampled = three._replace(sampling=Sampling())
    ops.run([sampled, three, three._replace(targets=[0, 0]), sampled._replace(targets=[0])])
    assert same_bits(out[:5], x[[2, 6, 7, 9, 11]])


def test_concatenate_copies_its_parts_side_by_side(path):
    parts = [torch.randn(5, 40)[:, 3 : 3 + width] for width in (7, 1, 19)]
    assert same_bits(computed(path, 5, lambda ops: ops.concatenate(parts)), torch.cat(parts, 1))
