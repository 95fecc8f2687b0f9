import random
from typing import NamedTuple

import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.operations import KVPages
from greenroom.kernels.step import Chunk
from greenroom.messages.model import PAGE_TOKENS, AttentionKind, first_visible, pages_for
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


class Variant(NamedTuple):
    kind: AttentionKind = "full"
    window: int = 0
    softcap: float | None = None
    sinks: torch.Tensor | None = None


PLAIN = Variant()
SINKS = torch.tensor([-30.0, -1, 0, 2, 5, 30])
VARIANTS = [
    Variant("sliding", 1),
    Variant("sliding", 6, sinks=SINKS),
    Variant("sliding", 275, softcap=3),
    Variant("chunked", 5),
    Variant("chunked", 259),
    Variant(softcap=50, sinks=SINKS),
]


def random_qkv(heads):
    return [torch.randn(TOKENS, count * heads.dim) for count in (heads.queries, heads.kv, heads.kv)]


def frequencies_of(heads):
    return 1e4 ** -torch.linspace(0, 1, heads.dim // 2)


def attended(path, heads, dtype, qkv, sizes, table, threads=2, variant=PLAIN):
    """Runs one sequence, in chunks of the sizes given, over pages that start out full of NaN."""
    pages = torch.full((PAGES, heads.kv, 2 * PAGE_TOKENS * heads.dim), torch.nan, dtype=dtype)
    cache, rows = KVPages(pages, 0, heads.dim, variant.kind, variant.window), [torch.empty_like(x) for x in qkv]
    ops = program(path, TOKENS, threads)
    ops.rope_and_store(*rows, ops.rope_angles(frequencies_of(heads)), cache)
    out = ops.attend(rows[0], cache, 2 * heads.dim**-0.5, softcap=variant.softcap, sinks=variant.sinks)
    results, start = [], 0
    while start < TOKENS:
        size = min(sizes(), TOKENS - start)
        for row, x in zip(rows, qkv, strict=True):
            row[:size] = x[start : start + size]
        freed = first_visible(variant.kind, variant.window, start) // PAGE_TOKENS
        ops.run([Chunk([0] * size, start, [[-1] * freed + list(table[freed:])], None)])
        results.append(out[:size].clone())
        start += size
    assert pages[sorted(set(range(PAGES)) - set(table[: pages_for(TOKENS)]))].isnan().all()
    return torch.cat(results)


def assert_matches_the_reference(out, path, heads, dtype, qkv, variant=PLAIN):
    queries, keys, values = qkv
    angles = reference.rope_angles(frequencies_of(heads), torch.arange(TOKENS))
    queries, keys = reference.rope(queries, angles), reference.rope(keys, angles)
    in_pairs = (path, dtype) == ("avx512", torch.bfloat16)  # Then queries and softmax weights are bfloat16 too.

    def weighted(values):
        rounded = queries.to(dtype) if in_pairs else queries
        return reference.attend(
            rounded, keys.to(dtype), values.to(dtype), heads.dim, 2 * heads.dim**-0.5, **variant._asdict()
        )

    rounding = weighted(values.abs()) * 2**-8 if in_pairs else 0  # The most that rounding each weight can do.
    assert ((out - weighted(values)).abs() <= 2e-5 + rounding).all()


def test_rope_and_attention_match_the_reference(path, heads, dtype):
    qkv = random_qkv(heads)
    assert_matches_the_reference(
        attended(path, heads, dtype, qkv, lambda: TOKENS, range(PAGES)), path, heads, dtype, qkv
    )


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: str(variant[:3]))
def test_windows_caps_and_sinks_match_the_reference_in_any_chunks(path, dtype, variant):
    heads, rng = Heads(6, 2, 18), random.Random(0)
    qkv = random_qkv(heads)
    whole = attended(path, heads, dtype, qkv, lambda: TOKENS, range(PAGES), 1, variant)
    assert_matches_the_reference(whole, path, heads, dtype, qkv, variant)
    for largest in 1, 20:
        sizes, table = lambda largest=largest: rng.randint(1, largest), rng.sample(range(PAGES), PAGES)
        assert same_bits(attended(path, heads, dtype, qkv, sizes, table, 2, variant), whole)


def test_a_token_of_nan_spoils_only_those_whose_window_holds_it(path, dtype):
    heads = Heads(6, 2, 18)
    qkv = random_qkv(heads)
    for x in qkv:
        x[[132, 301]] = torch.nan
    out = attended(path, heads, dtype, qkv, lambda: TOKENS, range(PAGES), variant=Variant("sliding", 20))
    assert out.isnan().any(1).nonzero().flatten().tolist() == [*range(132, 152), *range(301, 321)]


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


@pytest.mark.parametrize("threads", [1, 3])
def test_sequences_that_share_pages_have_the_bits_that_each_has_alone(path, heads, dtype, threads):
    rng, count = random.Random(0), 23
    pages = torch.randn(200, heads.kv, 2 * PAGE_TOKENS * heads.dim).to(dtype)
    trunks = [rng.sample(range(200), 60) for _ in range(2)]
    tables = [
        rng.choice(trunks)[: rng.choice([0, 15, 16, 33, 48, 60])] + rng.sample(range(200), 60) for _ in range(count)
    ]
    chunks = [Chunk([0], rng.choice([3, 254, 255, 256, 511, 700, 950]), [table], None) for table in tables]
    queries = torch.randn(count, heads.queries * heads.dim)
    ops, rows = program(path, count, threads), queries.clone()
    out = ops.attend(rows, KVPages(pages, 0, heads.dim), 0.3)
    ops.run(chunks)
    together = out.clone()
    for index, chunk in enumerate(chunks):
        rows[0] = queries[index]
        ops.run([chunk])
        assert same_bits(out[0], together[index])
