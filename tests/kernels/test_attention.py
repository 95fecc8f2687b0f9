import random
from typing import NamedTuple

import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.operations import KVPages
from greenroom.kernels.step import Chunk
from greenroom.messages.model import PAGE_TOKENS, pages_for
from tests.kernels.programs import program, same_bits

TOKENS = 541
PAGES = 50


class Heads(NamedTuple):
    queries: int
    kv: int
    dim: int


@pytest.fixture(
    params=[Heads(1, 1, 2), Heads(6, 2, 18), Heads(2, 2, 64), Heads(3, 1, 64), Heads(14, 1, 96), Heads(4, 1, 128)],
    ids=str,
)
def heads(request):
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float32], ids=str)
def dtype(request):
    return request.param


def random_qkv(heads):
    return [torch.randn(TOKENS, count * heads.dim) for count in (heads.queries, heads.kv, heads.kv)]


def frequencies_of(heads):
    return 1e4 ** -torch.linspace(0, 1, heads.dim // 2)


def attended(path, heads, dtype, qkv, sizes, table, threads=2):
    """Runs one sequence, in chunks of the sizes given, over pages that start out full of NaN."""
    pages = torch.full((PAGES, heads.kv, 2 * PAGE_TOKENS * heads.dim), torch.nan, dtype=dtype)
    cache, rows = KVPages(pages, 0, heads.dim), [torch.empty_like(x) for x in qkv]
    ops = program(path, TOKENS, threads)
    ops.rope_and_store(*rows, ops.rope_angles(frequencies_of(heads)), cache)
    out = ops.attend(rows[0], cache, 2 * heads.dim**-0.5)
    results, start = [], 0
    while start < TOKENS:
        size = min(sizes(), TOKENS - start)
        for row, x in zip(rows, qkv, strict=True):
            row[:size] = x[start : start + size]
        ops.run([Chunk([0] * size, start, [table], None)])
        results.append(out[:size].clone())
        start += size
    assert pages[sorted(set(range(PAGES)) - set(table[: pages_for(TOKENS)]))].isnan().all()
    return torch.cat(results)


def test_rope_and_attention_match_the_reference(path, heads, dtype):
    queries, keys, values = qkv = random_qkv(heads)
    angles = reference.rope_angles(frequencies_of(heads), torch.arange(TOKENS))
    queries, keys = reference.rope(queries, angles), reference.rope(keys, angles)
    queries = queries.to(dtype) if path == "avx512" else queries  # It multiplies bfloat16 pairs.
    expected = reference.attend(queries, keys.to(dtype), values.to(dtype), heads.dim, 2 * heads.dim**-0.5)
    out = attended(path, heads, dtype, qkv, lambda: TOKENS, range(PAGES))
    torch.testing.assert_close(out, expected, atol=2e-5, rtol=0)


def test_attention_has_the_same_bits_in_any_chunks_and_pages_on_any_threads(path, heads, dtype):
    qkv, rng = random_qkv(heads), random.Random(0)
    whole = attended(path, heads, dtype, qkv, lambda: TOKENS, range(PAGES), threads=1)
    for threads, largest in [(2, 1), (3, 12), (1, 150)]:
        table = rng.sample(range(PAGES), PAGES)
        out = attended(path, heads, dtype, qkv, lambda largest=largest: rng.randint(1, largest), table, threads)
        assert same_bits(out, whole)


def test_a_later_token_of_nan_spoils_no_earlier_one(path, heads, dtype):
    qkv = random_qkv(heads)
    clean = attended(path, heads, dtype, qkv, lambda: TOKENS, range(PAGES))
    for x in qkv:
        x[133] = torch.nan
    spoiled = attended(path, heads, dtype, qkv, lambda: TOKENS, range(PAGES))
    assert same_bits(spoiled[:133], clean[:133])
    assert spoiled[133:].isnan().all()
