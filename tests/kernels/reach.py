"""Attention that isn't causal, on either device: within whole spans, and across to another sequence's keys."""

import random
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations import KVPages
from greenroom.kernels.operations.kv_codes import vector_bytes
from greenroom.kernels.reference.kv_codes import round_keys, round_vectors
from greenroom.kernels.step import Chunk
from greenroom.messages.media import Span
from greenroom.messages.model import NO_PAGE, PAGE_TOKENS, first_visible, pages_for
from tests.kernels.programs import same_bits


class Case(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    tokens: int
    wholes: tuple[tuple[int, int], ...] = ()  # Each one's start and end.
    kind: str = "full"
    window: int = 0
    coding: str | None = None

    def __str__(self):
        return f"{self.kind}-{self.dim}-{self.tokens}-{self.coding}"

    @property
    def spans(self):
        """A medium's span that isn't whole changes nothing."""
        wholes = [Span(start, end - start, whole=True) for start, end in self.wholes]
        return wholes + [Span(self.tokens - 2, 2, digest="causal")] * all(w.end < self.tokens - 1 for w in wholes)


class Layer:
    """Random queries, keys and values, and pages that start out as all ones, which are NaN."""

    def __init__(self, make_routines, case, dtype, positions):
        self.case, self.dtype, self.scale = case, dtype, 2 * case.dim**-0.5
        self.widths = [count * case.dim for count in (case.heads, case.kv_heads, case.kv_heads)]
        self.qkv = torch.randn(positions, sum(self.widths)).to(dtype)
        self.ops = ops = make_routines(StepLimits(positions, positions, seats=2))
        self.rows = ops.given(sum(self.widths), exact=dtype == torch.float32)
        self.queries, self.keys, self.values = self.rows.split(self.widths, 1)
        vector = vector_bytes(case.coding, case.dim) if case.coding else case.dim * dtype.itemsize
        shape = 2 * pages_for(positions), case.kv_heads, 2 * PAGE_TOKENS * vector
        self.memory = torch.full(shape, 255, dtype=torch.uint8, device=ops.place)
        self.table = random.Random(positions).sample(range(len(self.memory)), len(self.memory))

    def cache(self, group, kind, window):
        data = self.memory if self.case.coding else self.memory.view(self.dtype)
        return KVPages(data, group, self.case.dim, kind, window, self.case.coding)

    def run(self, routine, *chunks):
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        self.rows[: len(positions)] = self.qkv[positions]
        self.ops.begin(chunks)
        return routine()[: len(positions)].to("cpu", copy=True)

    def assert_matches_the_reference(self, out, roundings, queries=slice(None)):
        case, (all_queries, keys, values) = self.case, self.qkv.split(self.widths, 1)
        keys, values = round_keys(keys, case.coding, case.dim), round_vectors(values, case.coding, case.dim)
        reach = {"kind": case.kind, "window": case.window, "spans": case.spans}
        expected = reference.attend(all_queries[queries], keys, values, case.dim, self.scale, **reach)
        rounding = roundings * torch.finfo(self.dtype).eps / 2 * values.abs().max()
        assert (out - expected).abs().max() <= 2e-5 + rounding


def check_whole_spans(make_routines, case, dtype, roundings):
    """Returns the result of one chunk, once every other way to run the sequence has given its bits."""
    layer = Layer(make_routines, case, dtype, case.tokens)
    ops, cache = layer.ops, layer.cache(0, case.kind, case.window)
    ops.rope_and_store(layer.queries, layer.keys, layer.values, None, cache)
    routine = ops.cut(ops.attend(layer.queries, cache, layer.scale))

    def chunk(start, end, table=layer.table):
        freed = first_visible(case.kind, case.window, start) // PAGE_TOKENS
        return Chunk([0] * (end - start), start, [[NO_PAGE] * freed + table[freed:]], None, spans=case.spans)

    whole = layer.run(routine, chunk(0, case.tokens))
    layer.assert_matches_the_reference(whole, roundings)

    start, end = case.wholes[-1]
    with pytest.raises(ValueError, match="inside a span"):
        ops.begin([chunk(0, end - 1)])
    for inside in (start + end) // 2, end - 1:  # As after a cache hit, and beside a sequence with no spans.
        other = chunk(0, 1, layer.table[::-1])._replace(spans=())
        assert same_bits(layer.run(routine, other, chunk(inside, end))[1:].float(), whole[inside:end].float())

    layer.memory.fill_(255)
    cuts = sorted({0, max(0, start - 3), *(end for _, end in case.wholes), case.tokens})
    cuts = [cut for cut in cuts if not any(start < cut < end for start, end in case.wholes)]
    chunked = [layer.run(routine, chunk(start, end, layer.table[::-1])) for start, end in pairwise(cuts)]
    assert same_bits(torch.cat(chunked).float(), whole.float())
    return whole


def check_cross_attention(make_routines, case, dtype, roundings):
    """As in Whisper: the keys have the first positions, and a text with a group of its own has the rest."""
    first = pages_for(case.window) * PAGE_TOKENS
    layer = Layer(make_routines, case, dtype, first + case.tokens)
    ops, cross, own = layer.ops, layer.cache(0, "cross", case.window), layer.cache(1, "chunked", first)
    ops.rope_and_store(layer.keys, layer.keys, layer.values, None, cross)
    store = ops.cut(layer.keys)
    ops.rope_and_store(layer.queries, layer.keys, layer.values, None, own)
    attend = ops.cut(ops.attend(layer.queries, cross, layer.scale))
    pages = pages_for(first)
    keys_table, text_table = layer.table[:pages], [NO_PAGE] * pages + layer.table[pages:]

    def text(start, end, table=keys_table, **fields):
        return Chunk([0] * (end - start), first + start, [table, text_table], None, **fields)

    source = Chunk([0] * first, 0, [keys_table, [NO_PAGE]], None, seat=1)
    layer.run(store, source)
    whole = layer.run(attend, text(0, case.tokens, seat=1, continues=True))
    layer.assert_matches_the_reference(whole, roundings, queries=slice(first, None))

    layer.qkv[case.window : first] = torch.nan  # They fill the last page, and no query may see them.
    layer.run(store, source._replace(tokens=[0] * 5), source._replace(tokens=[0] * (first - 5), start=5, seat=0))
    padded = keys_table + [NO_PAGE] * 3
    for cuts in [0, 1], [0, 1, 2, 3], [0, 1, 4, case.tokens]:
        out = layer.run(attend, *(text(start, end, padded) for start, end in pairwise(cuts)))
        assert same_bits(out.float(), whole[: cuts[-1]].float())

    for routine, bad, complaint in [
        (attend, source, "need|page -1"),
        (store, text(0, 1, padded), "page -1"),
        (attend, text(0, 1, keys_table[:-1]), f"{case.window} tokens need {pages} pages"),
        (attend, text(0, 1, [NO_PAGE, *keys_table[1:]], seat=1, continues=True), "page -1"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            layer.run(routine, bad)
    return whole
