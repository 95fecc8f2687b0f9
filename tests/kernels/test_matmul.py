import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.step import Chunk
from tests.kernels.programs import computed, packed, program, same_bits

SHAPES = [(1, 1), (17, 3), (64, 64), (139, 78), (200, 333)]  # Outputs and inputs.


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def dtype(request):
    return request.param


@pytest.fixture(params=["bfloat16", "float32", "lossless", "int8", "int4"])
def format(request):
    return request.param


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_matmul_matches_the_reference(path, dtype, shape):
    weight, bias = torch.randn(shape).to(dtype), torch.randn(shape[0])
    x, residual = torch.randn(29, shape[1]), torch.randn(29, shape[0])
    # The one path that multiplies bfloat16 pairs rounds its inputs too.
    multiplied = x.to(dtype).float() if path == "avx512" else x
    plain = computed(path, 29, lambda ops: ops.matmul(x, packed(weight)))
    torch.testing.assert_close(plain, reference.matmul(multiplied, weight), atol=5e-5, rtol=1e-5)
    added = computed(path, 29, lambda ops: ops.matmul(x, packed(weight), bias, add_to=residual.clone()))
    assert same_bits(added, plain + bias + residual)


def test_a_row_has_the_same_bits_in_a_batch_of_any_size_on_any_threads(path, format):
    weight, x = packed(torch.randn(139, 179), format), torch.randn(421, 179)
    whole = computed(path, len(x), lambda ops: ops.matmul(x, weight), threads=1)
    for rows in [*range(1, 28), 64, 193, 400]:
        part = computed(path, rows, lambda ops, rows=rows: ops.matmul(x[rows // 20 :], weight), threads=1 + rows % 3)
        assert same_bits(part, whole[rows // 20 :][:rows])


def test_a_row_of_nan_spoils_no_other(path, format):
    weight, x = packed(torch.randn(40, 77), format), torch.randn(9, 77)
    clean = computed(path, 9, lambda ops: ops.matmul(x, weight))
    x[4, 76] = torch.nan
    spoiled = computed(path, 9, lambda ops: ops.matmul(x, weight))
    assert spoiled[4].isnan().all()
    assert same_bits(spoiled[[0, 1, 2, 3, 5, 6, 7, 8]], clean[[0, 1, 2, 3, 5, 6, 7, 8]])


def test_matmul_touches_only_its_own_rows_and_columns(path, format):
    wide_x, wide_out = torch.full((9, 50), torch.nan), torch.ones(9, 40)
    wide_x[:7, 5:40] = torch.randn(7, 35)
    weight = packed(torch.randn(21, 35), format)
    out = computed(path, 7, lambda ops: ops.matmul(wide_x[:, 5:40], weight, add_to=wide_out[:, 3:24]))
    assert out.isfinite().all()
    wide_out[:7, 3:24] = 1
    assert (wide_out == 1).all()


def test_embed_reads_the_packed_table(path, dtype):
    table, tokens = torch.randn(139, 77).to(dtype), [0, 138, 15, 16, 64, 64]
    ops = program(path, len(tokens))
    out = ops.embed(packed(table))
    ops.run([Chunk(tokens, 0, [], None)])
    assert same_bits(out, reference.embed(table, torch.tensor(tokens)))


@pytest.mark.parametrize(
    ("x", "complaint"),
    [
        (torch.zeros(4, 9), "expected rows of 8"),
        (torch.zeros(3, 8), "room for the largest step"),
        (torch.zeros(8, 4).T, "contiguous"),
        (torch.zeros(4, 8, dtype=torch.float64), "float32"),
    ],
)
def test_the_launcher_refuses_what_does_not_fit(x, complaint):
    with pytest.raises(ValueError, match=complaint):
        program("portable", 4).matmul(x, packed(torch.zeros(5, 8)))
