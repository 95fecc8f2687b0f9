import random
from typing import NamedTuple

import pytest
import torch

from greenroom.kernels.operations.latent import LatentPages, rows_per_head
from greenroom.kernels.reference import latent as reference
from greenroom.kernels.step import Chunk
from greenroom.messages.model import PAGE_TOKENS, pages_for
from tests.kernels.programs import computed, packed, program, same_bits

TOKENS = 531
PAGES = 50
SCALE = 0.3


class Shape(NamedTuple):
    heads: int
    rank: int
    rotary_dim: int


@pytest.fixture(
    params=[(Shape(1, 3, 2), "bfloat16"), (Shape(19, 70, 8), "bfloat16"), (Shape(35, 19, 6), "float32")], ids=str
)
def case(request):
    shape, dtype = request.param
    heads, rank, rotary_dim = shape
    inputs = [torch.randn(TOKENS, width) for width in (heads * rank, heads * rotary_dim, rank, rotary_dim)]
    return shape, getattr(torch, dtype), inputs


def attended(path, shape, dtype, inputs, sizes=lambda: TOKENS, table=range(PAGES), threads=2):
    """Runs one sequence, in chunks of the sizes given, over pages that start out full of NaN."""
    pages = torch.full((PAGES, PAGE_TOKENS * (shape.rank + shape.rotary_dim)), torch.nan, dtype=dtype)
    cache, rows = LatentPages(pages, 0, shape.rank, shape.rotary_dim), [torch.empty_like(x) for x in inputs]
    ops = program(path, TOKENS, threads)
    ops.latent.store(*rows[2:], cache)
    out = ops.latent.attend(*rows[:2], cache, SCALE)
    results, start = [], 0
    while start < TOKENS:
        size = min(sizes(), TOKENS - start)
        for row, x in zip(rows, inputs, strict=True):
            row[:size] = x[start : start + size]
        ops.run([Chunk([0] * size, start, [table], None)])
        results.append(out[:size].clone())
        start += size
    assert pages[sorted(set(range(PAGES)) - set(table[: pages_for(TOKENS)]))].isnan().all()
    return torch.cat(results)


def test_latent_attention_matches_the_reference(path, case):
    _, dtype, (queries, rotary_queries, latents, keys) = case
    rows = slice(-300, None)  # They have one, two and three spans.
    # avx512 multiplies bfloat16 pairs, so it rounds the queries, and each weight by at most this share.
    factors, rounding = (dtype, 2**-8) if (path, dtype) == ("avx512", torch.bfloat16) else (torch.float32, 0)
    inputs = queries[rows].to(factors), rotary_queries[rows].to(factors), latents.to(dtype), keys.to(dtype)
    errors = (attended(path, *case)[rows] - reference.attend(*inputs, SCALE)).abs()
    assert errors.max() <= 2e-5 + rounding * latents.abs().max()
    assert errors.mean() <= 2e-6 + rounding * 0.1


def test_latent_attention_has_the_same_bits_in_any_chunks_and_pages_on_any_threads(path, case):
    whole, rng = attended(path, *case, threads=1), random.Random(0)
    for threads, largest in [(2, 3), (3, 150)]:
        table = rng.sample(range(PAGES), PAGES)
        assert same_bits(attended(path, *case, lambda largest=largest: rng.randint(1, largest), table, threads), whole)


def test_a_later_latent_of_nan_spoils_no_earlier_token(path, case):
    clean = attended(path, *case)
    case[2][2][133] = torch.nan
    spoiled = attended(path, *case)
    assert same_bits(spoiled[:133], clean[:133])
    assert spoiled[133:].isnan().all()


def test_sequences_that_share_a_step_each_read_their_own_pages(path):
    pages = torch.randn(PAGES, PAGE_TOKENS * 24)
    queries, rotary_queries = torch.randn(2, 3 * 20), torch.randn(2, 3 * 4)
    ops = program(path, 2)
    out = ops.latent.attend(queries, rotary_queries, LatentPages(pages, 0, 20, 4), SCALE)
    chunks = [Chunk([0], 300, [range(19)], None), Chunk([0], 20, [[41, 30]], None)]
    ops.run(chunks)
    for row, chunk in enumerate(chunks):
        latents, keys = pages[list(chunk.pages[0])].split([PAGE_TOKENS * 20, PAGE_TOKENS * 4], 1)
        history = latents.reshape(-1, 20)[: chunk.start + 1], keys.reshape(-1, 4)[: chunk.start + 1]
        expected = reference.attend(queries[row, None], rotary_queries[row, None], *history, SCALE)
        torch.testing.assert_close(out[row, None], expected, atol=2e-5, rtol=0)


def stacked(weights, format=None):
    outputs = weights.shape[1]
    return packed(torch.nn.functional.pad(weights, (0, 0, 0, rows_per_head(outputs) - outputs)).flatten(0, 1), format)


def test_each_head_is_projected_by_its_own_matrix(path):
    x, weights = torch.randn(9, 5 * 13), torch.randn(5, 70, 13)
    out = computed(path, 9, lambda ops: ops.latent.project_heads(x, stacked(weights), 70))
    torch.testing.assert_close(out, reference.project_heads(x, weights), atol=1e-5, rtol=0)


@pytest.mark.parametrize("format", ["bfloat16", "int8"])
def test_a_head_has_the_bits_of_a_matmul_of_one_row(path, format):
    x, weights = torch.randn(9, 3 * 70), torch.randn(3, 21, 70)
    out = computed(path, 9, lambda ops: ops.latent.project_heads(x, stacked(weights, format), 21), threads=3)
    alone = computed(path, 1, lambda ops: ops.matmul(x[8:, 140:], packed(weights[2], format)))
    assert same_bits(out[8:, 42:], alone)


def test_shapes_that_do_not_fit_are_refused(path):
    latent, cache = program(path, 1).latent, LatentPages(torch.zeros(2, PAGE_TOKENS * 12), 0, 8, 4)
    with pytest.raises(ValueError, match="each head needs a matrix"):
        latent.project_heads(torch.zeros(1, 24), stacked(torch.zeros(2, 5, 8)), 5)
    with pytest.raises(ValueError, match="expected rows of 8"):
        latent.attend(torch.zeros(1, 16), torch.zeros(1, 4), cache, SCALE)
    with pytest.raises(ValueError, match="a page must fit"):
        latent.store(torch.zeros(1, 9), torch.zeros(1, 4), cache._replace(rank=9))
