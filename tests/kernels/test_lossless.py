import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.cpu.packing import packed_bytes
from greenroom.kernels.step import Chunk
from tests.kernels.programs import computed, packed, program, same_bits


def awkward_weight(inputs):
    """Rows of very different sizes, a row of zeros, and weights that are far above and below the rest of their row."""
    weight = torch.randn(37, inputs) * torch.logspace(-20, 10, 37)[:, None]
    weight[5] = 0
    for row in range(0, 37, 3):
        weight[row, torch.randperm(inputs)[:3]] *= torch.tensor([0, 1e-9, 1e7])
    return weight.bfloat16()


@pytest.mark.parametrize("inputs", [7, 64, 333])
def test_every_bit_of_every_weight_comes_back(path, inputs):
    weight = awkward_weight(inputs)
    weight[1, :4] = torch.tensor([torch.inf, -0.0, 1e-40, -3e38])
    ops = program(path, len(weight))
    out = ops.embed(packed(weight, "lossless"))
    ops.run([Chunk(range(len(weight)), 0, [], None)])
    assert same_bits(out, weight.float())


@pytest.mark.parametrize("inputs", [7, 64, 333])
def test_matmul_matches_the_reference_with_the_same_bits_alone(path, inputs):
    weight, x = awkward_weight(inputs), torch.randn(29, inputs).bfloat16().float()
    out = computed(path, 29, lambda ops: ops.matmul(x, packed(weight, "lossless")))
    assert ((out - reference.matmul(x, weight)).abs() <= 1e-6 * reference.matmul(x.abs(), weight.abs())).all()
    assert same_bits(computed(path, 1, lambda ops: ops.matmul(x[17:], packed(weight, "lossless"))), out[17:18])


def test_a_row_that_it_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="zero, or far from the rest"):
        packed(torch.randn(1, 64).relu(), "lossless")


def test_it_takes_about_twelve_bits_a_weight():
    assert 12 < 8 * packed_bytes(640, 960, "lossless") / (640 * 960) < 12.3
