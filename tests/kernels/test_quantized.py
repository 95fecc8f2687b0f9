import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.cpu.packing import pack_rows, packed_bytes
from greenroom.kernels.step import Chunk
from tests.kernels.programs import computed, packed, program

# The error of evenly spaced levels over 64 normal numbers, which span 4.7 deviations, relative to those numbers.
ERRORS = {"int8": 4.7 / 255 / 12**0.5, "int4": 4.7 / 15 / 12**0.5}


@pytest.fixture(params=ERRORS)
def format(request):
    return request.param


def unpacked(path, matrix):
    ops = program(path, matrix.outputs)
    rows = ops.embed(matrix)
    ops.run([Chunk(range(matrix.outputs), 0, [], None)])
    return rows.clone()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("inputs", [64, 333])
def test_weights_lose_no_more_than_their_levels_imply(path, format, dtype, inputs):
    weight = (torch.randn(139, inputs) * torch.logspace(-3, 2, 139)[:, None]).to(dtype)
    errors = (unpacked(path, packed(weight, format)) - weight).norm(dim=1) / weight.float().norm(dim=1)
    assert errors.mean() < 1.03 * ERRORS[format]
    assert errors.max() < 2 * ERRORS[format]


def test_zeros_stay_zeros_and_nan_stays_nan(path, format):
    weight = torch.zeros(2, 64)
    weight[1, 7] = torch.nan
    out = computed(path, 2, lambda ops: ops.matmul(torch.tensor([[0.0], [1.0]]).repeat(1, 64), packed(weight, format)))
    assert out[:, 0].abs().max() < 1e-20
    assert out[:, 1].isnan().all()


@pytest.mark.parametrize("rows", [1, 2, 29])
def test_matmul_matches_the_reference_on_inputs_that_are_already_bytes(path, format, rows):
    matrix = packed(torch.randn(139, 320) + 0.3, format)
    x = reference.quantize_inputs(torch.randn(rows, 320) * torch.logspace(-1, 1, 320)).float()
    out = computed(path, rows, lambda ops: ops.matmul(x, matrix))
    torch.testing.assert_close(out, reference.matmul(x, unpacked(path, matrix)), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("inputs", [1, 78, 333])
def test_inputs_lose_no_more_than_bytes_imply_even_beside_an_outlier(path, format, inputs):
    weight, x = torch.randn(139, inputs), torch.randn(29, inputs)
    x[:, 5::64] *= 50
    matrix = packed(weight, format)
    out, exact = computed(path, 29, lambda ops: ops.matmul(x, matrix)), reference.matmul(x, unpacked(path, matrix))
    assert (out - exact).norm() / exact.norm() < 0.004


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_overflow(path, format, sign):
    """After rotation, every input is 127 times the sign. Each weight is the lowest level or the highest, bar one."""
    x, weight = torch.zeros(1, 64), torch.ones(2, 64) * torch.tensor([[1], [-1]])
    x[0, 0] = sign
    weight[:, 0] -= 32 * weight[:, 0]
    matrix = packed(weight, format)
    out = computed(path, 1, lambda ops: ops.matmul(x, matrix))
    torch.testing.assert_close(out, reference.matmul(x, unpacked(path, matrix)))


def test_packing_in_pieces_gives_the_same_bytes(format):
    weight = torch.randn(50, 100)
    whole, pieces = packed(weight, format), packed(torch.zeros(50, 100), format)
    for first in range(0, 50, 7):
        pack_rows(weight[first : first + 7], pieces, first)
    assert torch.equal(whole.data, pieces.data)


def test_a_weight_takes_half_a_bit_more_than_its_name_says():
    assert [8 * packed_bytes(640, 960, format) / (640 * 960) for format in ("int8", "int4")] == [8.5, 4.5]
