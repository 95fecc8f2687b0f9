import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.step import Chunk
from greenroom.messages.sampling import Sampling
from tests.kernels.programs import computed, program, same_bits

WIDTHS = [1, 7, 16, 139]


@pytest.mark.parametrize("width", WIDTHS)
def test_rms_norm_matches_the_reference(path, width):
    x, weight = torch.randn(11, width) * torch.logspace(-6, 6, 11)[:, None], torch.randn(width)
    x[3] = 0
    out = computed(path, 11, lambda ops: ops.rms_norm(x, weight, 1e-5))
    torch.testing.assert_close(out, reference.rms_norm(x, weight, 1e-5), atol=0, rtol=1e-6)


@pytest.mark.parametrize("width", WIDTHS)
def test_silu_gate_matches_the_reference(path, width):
    gate, up = torch.randn(11, width) * torch.logspace(-3, 4, 11)[:, None], torch.randn(11, width)
    out = computed(path, 11, lambda ops: ops.silu_gate(gate, up))
    torch.testing.assert_close(out, reference.silu_gate(gate, up), atol=1e-7, rtol=1e-6)


def test_a_loops_tail_has_the_arithmetic_of_its_body(path):
    gate, up = torch.randn(50, 1).repeat(1, 37), torch.randn(50, 1).repeat(1, 37)
    out = computed(path, 50, lambda ops: ops.silu_gate(gate, up))
    assert same_bits(out, out[:, :1].expand_as(out))


def test_rope_angles_match_the_reference_at_far_positions(path):
    frequencies, starts = 1e4 ** -torch.linspace(0, 1, 9), [0, 1000, 131_000]
    ops = program(path, 9)
    out = ops.rope_angles(frequencies)
    ops.run([Chunk([0] * 3, start, [], None) for start in starts])
    positions = torch.tensor([start + i for start in starts for i in range(3)])
    torch.testing.assert_close(out, reference.rope_angles(frequencies, positions), atol=1e-7, rtol=0)


def test_keep_sampled_keeps_the_rows_whose_logits_are_wanted(path):
    x = torch.randn(12, 5)
    ops = program(path, 12)
    out = ops.keep_sampled(x)
    three = Chunk([0] * 3, 0, [], None)
    sampled = three._replace(sampling=Sampling())
    ops.run([sampled, three, three._replace(targets=[0, 0]), sampled._replace(targets=[0])])
    assert same_bits(out[:5], x[[2, 6, 7, 9, 11]])
