"""Attention over a cache of codes."""

import random
from typing import NamedTuple, get_args

import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.operations import KVPages
from greenroom.kernels.operations.kv_codes import rotation_dims, vector_bytes
from greenroom.kernels.operations.latent import LatentPages
from greenroom.kernels.reference import latent as latent_reference
from greenroom.kernels.reference.kv_codes import rotate, round_keys, round_vectors
from greenroom.kernels.step import Chunk
from greenroom.messages.model import PAGE_TOKENS, KVCoding, first_visible, pages_for
from tests.kernels.programs import program, same_bits

TOKENS, PAGES, SCALE = 290, 24, 0.2


class Heads(NamedTuple):
    queries: int
    kv: int
    dim: int
    kind: str = "full"
    window: int = 0

    def inputs(self, tokens=TOKENS):
        queries, keys, values = (torch.randn(tokens, count * self.dim) for count in (self.queries, self.kv, self.kv))
        keys[:, 3] += 8
        return [queries, keys, values * torch.rand(tokens, 1)]

    def page_shape(self, coding):
        return self.kv, 2 * PAGE_TOKENS * vector_bytes(coding, self.dim)

    def record(self, ops, pages, coding, rows):
        cache = KVPages(pages, 0, self.dim, self.kind, self.window, coding)
        ops.rope_and_store(*rows, None, cache)
        return ops.attend(rows[0], cache, SCALE)

    def expected(self, coding, dtype, queries, keys, values):
        """In bfloat16, what is rounded once more is the rotated queries and keys."""

        def narrowed(x):
            return rotate(rotate(x, self.dim).to(dtype), self.dim) / rotation_dims(self.dim)

        if dtype == torch.float32:
            keys = round_keys(keys, coding, self.dim)
        else:
            keys = rotate(round_vectors(rotate(keys, self.dim), coding, self.dim).to(dtype), self.dim)
            queries, keys = narrowed(queries), keys / rotation_dims(self.dim)
        values = round_vectors(values, coding, self.dim).to(dtype)
        return reference.attend(queries, keys, values, self.dim, SCALE, kind=self.kind, window=self.window)


class Latents(NamedTuple):
    heads: int
    rank: int
    rotary_dim: int
    kind: str = "latent"
    window: int = 0

    def inputs(self):
        widths = self.heads * self.rank, self.heads * self.rotary_dim, self.rank, self.rotary_dim
        return [torch.randn(TOKENS, width) for width in widths]

    def page_shape(self, coding):
        return (PAGE_TOKENS * (vector_bytes(coding, self.rank) + vector_bytes(coding, self.rotary_dim)),)

    def record(self, ops, pages, coding, rows):
        cache = LatentPages(pages, 0, self.rank, self.rotary_dim, coding)
        ops.latent.store(*rows[2:], cache)
        return ops.latent.attend(*rows[:2], cache, SCALE)

    def expected(self, coding, dtype, queries, rotary_queries, latents, keys):
        rounded = round_vectors(latents, coding, self.rank), round_vectors(keys, coding, self.rotary_dim)
        return latent_reference.attend(*(x.to(dtype) for x in (queries, rotary_queries, *rounded)), SCALE)


LAYERS = [Heads(3, 1, 128), Heads(2, 2, 48, "sliding", 21), Heads(4, 2, 96, "chunked", 259), Latents(3, 80, 16)]
each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: layer.kind)
each_precision = pytest.mark.parametrize("precision", ["float32", "bfloat16"])


@pytest.fixture(params=get_args(KVCoding))
def coding(request):
    return request.param


def unwritten_pages(layer, coding, count=PAGES):
    """Half are all NaN, in codes and scales alike, and half are any bytes."""
    pages = torch.randint(256, (count, *layer.page_shape(coding)), dtype=torch.uint8)
    pages[::2] = 0xFF
    return pages


def attended(path, layer, coding, inputs, precision="float32", sizes=lambda: TOKENS, table=range(PAGES), threads=1):
    pages, rows = unwritten_pages(layer, coding), [torch.empty_like(x) for x in inputs]
    spare = sorted(set(range(PAGES)) - set(table[: pages_for(TOKENS)]))
    ops, before = program(path, TOKENS, threads, precision), pages[spare]
    out, results, start = layer.record(ops, pages, coding, rows), [], 0
    while start < TOKENS:
        size = min(sizes(), TOKENS - start)
        for row, x in zip(rows, inputs, strict=True):
            row[:size] = x[start : start + size]
        freed = first_visible(layer.kind, layer.window, start) // PAGE_TOKENS
        ops.run([Chunk([0] * size, start, [[-1] * freed + list(table[freed:])], None)])
        results.append(out[:size].clone())
        start += size
    assert torch.equal(pages[spare], before)
    return torch.cat(results)


@each_layer
@each_precision
def test_it_matches_the_reference_with_the_same_bits_in_any_chunks_and_pages(path, coding, layer, precision):
    inputs, rng = layer.inputs(), random.Random(0)
    whole = attended(path, layer, coding, inputs, precision)
    in_pairs = (path, precision) == ("avx512", "bfloat16")  # Then each softmax weight is rounded too.
    errors = (whole - layer.expected(coding, torch.bfloat16 if in_pairs else torch.float32, *inputs)).abs()
    assert errors.max() <= 2e-5 + in_pairs * 2**-8 * inputs[2].abs().max()
    assert errors.mean() <= 2e-6 + in_pairs * 2**-8 * 0.1

    def sizes():
        return rng.choice([1, 1, 3, 20, 41])

    assert same_bits(attended(path, layer, coding, inputs, precision, sizes, rng.sample(range(PAGES), PAGES), 3), whole)


def test_each_number_gets_the_nearest_code(path, coding):
    """A token that sees only itself gives back its value."""
    layer = Heads(1, 1, 64, "sliding", 1)
    queries, keys, values = layer.inputs()
    values *= 2.0 ** torch.randint(-20, 1, values.shape) * 2.0 ** torch.randint(-60, 60, (TOKENS, 1))
    values[0], values[1, :32] = 0, 0
    values[2:12] = torch.arange(-320, 320).view(10, 64) / {"fp8": 1, "int8": 4, "nvfp4": 1}[coding]  # With many ties.
    values[12] = torch.arange(-32, 32) % 24 * 0.25 * 448
    values[2:13, ::16] = {"fp8": 448, "int8": 127, "nvfp4": 6 * 448}[coding]
    out = attended(path, layer, coding, [queries, keys, values])
    torch.testing.assert_close(out, round_vectors(values, coding, 64), rtol=3e-7, atol=0)


def test_the_reference_has_the_formats_own_levels():
    ramp = torch.logspace(-7, 0, 15_000).view(-1, 15)
    vectors = torch.cat([torch.ones(len(ramp), 1), ramp], 1)
    e4m3 = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    levels = {"int8": torch.arange(128.0), "fp8": e4m3, "nvfp4": torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])}
    for coding, expected in levels.items():
        torch.testing.assert_close(round_vectors(vectors, coding, 16).abs().unique() * expected[-1], expected)


def test_rotating_spares_the_other_dimensions_of_a_key_with_an_outlier():
    keys = torch.randn(100, 64) + 50 * (torch.arange(64) == 7)
    assert (round_keys(keys, "int8", 64) - keys).norm() < (round_vectors(keys, "int8", 64) - keys).norm() / 4


@pytest.mark.parametrize("layer", [Heads(2, 1, 16), Latents(1, 16, 16)], ids=lambda layer: layer.kind)
@pytest.mark.parametrize("number", [torch.nan, -torch.inf])
def test_a_token_that_is_not_finite_spoils_all_that_see_it_and_no_other(path, coding, layer, number):
    inputs = layer.inputs()
    inputs[-1][5], inputs[-2][5] = 0, 0
    clean = attended(path, layer, coding, inputs, "bfloat16")
    assert clean.isfinite().all()
    for stored in -1, -2:
        changed = [x.clone() for x in inputs]
        changed[stored][133, 2] = number
        spoiled = attended(path, layer, coding, changed, "bfloat16")
        assert same_bits(spoiled[:133], clean[:133])
        assert spoiled[133:].isnan().all()


def test_sequences_in_one_step_have_the_bits_that_they_have_alone(path, coding):
    """Two share a prefix and take one token each. Two are long enough to need the same places for other pages."""
    layer, pages, table = Heads(2, 2, 16), 1200, list(range(1100))
    cache, rows = unwritten_pages(layer, coding, pages), layer.inputs(1100 * PAGE_TOKENS)
    filler = program(path, len(rows[0]), 1)
    filler.rope_and_store(*rows, None, KVPages(cache, 0, layer.dim, coding=coding))
    filler.run([Chunk([0] * len(rows[0]), 0, [table], None)])
    starts = [(1, table[:32]), (1, table[:32]), (20, table[:550]), (20, table[550:])]
    chunks = [
        Chunk([0] * size, len(prefix) * PAGE_TOKENS, [[*prefix, 1100 + 2 * i, 1101 + 2 * i]], None)
        for i, (size, prefix) in enumerate(starts)
    ]
    inputs = layer.inputs(42)

    def step(chunks, first_row, threads):
        ops = program(path, 42, threads, "bfloat16")
        out = layer.record(ops, cache, coding, [x.roll(-first_row, 0) for x in inputs])
        ops.run(chunks)
        return out[: sum(len(chunk.tokens) for chunk in chunks)].clone()

    alone = torch.cat([step([chunk], row, 2) for chunk, row in zip(chunks, (0, 1, 2, 22), strict=True)])
    assert alone.isfinite().all()
    assert same_bits(step(chunks, 0, 1), alone)


@pytest.mark.parametrize(
    ("cache", "complaint"),
    [
        (KVPages(torch.zeros(2, 1, 32 * 28, dtype=torch.uint8), 0, 24, coding="int8"), "whole blocks of 16"),
        (KVPages(torch.zeros(2, 1, 32 * 52, dtype=torch.uint8), 0, 48, coding="nvfp4"), "must fit"),
        (KVPages(torch.zeros(2, 1, 32 * 52), 0, 48, coding="fp8"), "bytes of codes"),
    ],
)
def test_pages_that_do_not_fit_their_coding_are_refused(cache, complaint):
    with pytest.raises(ValueError, match=complaint):
        program("portable", 1).attend(torch.zeros(1, 48), cache, 1)
