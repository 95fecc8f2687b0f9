import random
from itertools import pairwise
from typing import NamedTuple

import pytest
import torch

from greenroom.kernels import reference
from greenroom.kernels.operations import KVPages
from greenroom.kernels.reference.kv_codes import round_keys, round_vectors
from greenroom.kernels.step import Chunk
from greenroom.kernels.triton.chips import INTERPRETED
from greenroom.kernels.triton.pages import run_elements
from greenroom.kernels.triton.softmax import SEGMENT_TOKENS
from greenroom.messages.model import PAGE_TOKENS, first_visible, pages_for
from tests.kernels.triton.programs import DEVICE, HALF, assert_close, placed, program, run, same_bits

LONG = (1 if INTERPRETED else 8) * SEGMENT_TOKENS + 75


class Case(NamedTuple):
    heads: int
    kv_heads: int
    dim: int
    tokens: int = 83
    dtype: torch.dtype = HALF
    kind: str = "full"
    window: int = 0
    softcap: float | None = None
    sinks: bool = False
    rotates: bool = True
    coding: str | None = None


CASES = {
    "smallest": Case(1, 1, 2, dtype=torch.float32),
    "odd sizes": Case(6, 2, 18, dtype=torch.float32),
    "a large group": Case(19, 1, 80, 21, rotates=False),
    "a large head": Case(2, 1, 256, 41),
    "long": Case(2, 1, 16, LONG, sinks=True),
    "sliding": Case(1, 1, 16, LONG, torch.float32, "sliding", 200, softcap=3.0),
    "a short window": Case(4, 2, 16, kind="sliding", window=5, sinks=True),
    "chunked": Case(1, 1, 16, LONG, kind="chunked", window=260),
    "fp8": Case(2, 1, 16, 70, kind="sliding", window=20, sinks=True, coding="fp8"),
    "int8": Case(2, 2, 32, 21, softcap=3.0, coding="int8"),
    "nvfp4": Case(2, 1, 48, 21, torch.float32, rotates=False, coding="nvfp4"),
}


class Sequence:
    """One sequence's random queries, keys and values, and a cache that starts out as all ones, which are NaN."""

    def __init__(self, case):
        self.case, self.pages = case, pages_for(case.tokens) + 3
        widths = [count * case.dim for count in (case.heads, case.kv_heads, case.kv_heads)]
        self.qkv = torch.randn(case.tokens, sum(widths)).to(case.dtype)
        self.widths, self.frequencies = widths, 1e4 ** -torch.linspace(0, 1, case.dim // 2)
        self.options = {"softcap": case.softcap, "sinks": 2 * torch.randn(case.heads) if case.sinks else None}
        self.scale = 2 * case.dim**-0.5
        # A layer's pages lie apart, among the other layers'.
        shape = self.pages, 2, case.kv_heads, 2 * run_elements(case.dim, case.coding)
        self.memory = torch.empty(shape, dtype=torch.float32 if case.coding else case.dtype, device=DEVICE)
        data = self.memory[:, 1].view(torch.uint8 if case.coding else case.dtype)
        cache = KVPages(data, 0, case.dim, case.kind, case.window, case.coding)
        self.rows = placed(self.qkv)
        self.ops = ops = program(case.tokens, case.dtype, positions=case.tokens)
        ops.recorder.dtype = torch.float32  # For the result, as rounding would hide most differences in a sum's order.
        queries, keys, values = self.rows.split(widths, 1)
        ops.rope_and_store(queries, keys, values, ops.rope_angles(self.frequencies) if case.rotates else None, cache)
        self.out = ops.attend(queries, cache, self.scale, **self.options)
        self.forget(0)

    def forget(self, seed):
        self.memory.view(torch.uint8).fill_(255)
        self.table = random.Random(seed).sample(range(self.pages), pages_for(self.case.tokens))

    def attend(self, *spans):
        """Runs a step with a chunk for each range of positions. Pages that it has no more use for are freed."""
        positions, chunks = [position for span in spans for position in span], []
        self.rows[: len(positions)] = self.qkv[positions]
        for span in spans:
            freed = first_visible(self.case.kind, self.case.window, span.start) // PAGE_TOKENS
            chunks.append(Chunk([0] * len(span), span.start, [[-1] * freed + self.table[freed:]], None))
        self.out.fill_(7)
        run(self.ops, chunks)
        assert (self.out[len(positions) :] == 7).all()
        return self.out[: len(positions)].to("cpu", copy=True)

    def expected(self):
        case, (queries, keys, values) = self.case, self.qkv.split(self.widths, 1)
        if case.rotates:
            angles = reference.rope_angles(self.frequencies, torch.arange(case.tokens))
            queries, keys = (reference.rope(x.float(), angles).to(case.dtype) for x in (queries, keys))
        keys, values = round_keys(keys, case.coding, case.dim), round_vectors(values, case.coding, case.dim)
        reach = {"kind": case.kind, "window": case.window}
        return reference.attend(queries, keys, values, case.dim, self.scale, **reach, **self.options)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_attention_matches_the_reference_with_the_same_bits_in_prefill_decode_and_split_decode(case):
    sequence, last = Sequence(case), case.tokens - 1
    whole = sequence.attend(range(case.tokens))
    assert_close(whole.to(case.dtype), sequence.expected(), roundings=2)
    assert sequence.memory[:, 0].isnan().all()
    assert sequence.memory[sorted(set(range(sequence.pages)) - set(sequence.table))].isnan().all()

    sequence.forget(1)
    cuts = [0, 1, 7, last // 2, last // 2 + 1, last - 2]
    chunked = [sequence.attend(range(start, end)) for start, end in pairwise(cuts)]
    chunked += [sequence.attend(range(position, position + 1)) for position in range(last - 2, case.tokens)]  # Split.
    assert same_bits(torch.cat(chunked), whole)

    edges = [position for position in (0, 15, 16, 63, 64, 259, 260, 511, 512, last) if position <= last]
    many = edges if INTERPRETED else (edges * 20)[: min(150, case.tokens)]
    assert same_bits(sequence.attend(*(range(position, position + 1) for position in many)), whole[many])
    mixed = sequence.attend(range(last, last + 1), range(3, 9), range(17, 18))
    assert same_bits(mixed, whole[[last, *range(3, 9), 17]])


def test_one_long_context_among_short_ones_is_split_with_the_same_bits():
    sequence = Sequence(Case(2, 1, 16, 4200, kind="sliding", window=200))
    sequence.memory.normal_()
    spans = [range(position, position + 1) for position in (4199, *range(0, 300, 30))]
    sequence.attend(*spans)  # Each writes its key, which the others may read.
    together = sequence.attend(*spans)
    assert same_bits(together[:1], sequence.attend(spans[0]))
    assert same_bits(together[1:], sequence.attend(*spans[1:]))


@pytest.mark.parametrize("spoiled", [0, 1, 2], ids=["query", "key", "value"])
@pytest.mark.parametrize("coding", [None, "int8"])
def test_a_later_token_of_nan_spoils_no_earlier_one(spoiled, coding):
    sequence = Sequence(Case(2, 1, 16, 30, softcap=30.0, coding=coding))
    clean = sequence.attend(range(30))
    sequence.qkv.split(sequence.widths, 1)[spoiled][13] = torch.nan
    out = sequence.attend(range(30))
    assert same_bits(out[:13], clean[:13])
    assert out[13 : 30 if spoiled else 14].isnan().all()


def test_a_page_may_lie_past_what_32_bits_can_reach():
    pages = torch.empty(5, 2**29 + 64, dtype=HALF, device=DEVICE)[:, None, : 2 * PAGE_TOKENS * 16]  # Barely touched.
    ops, qkv = program(3, HALF), torch.randn(3, 3, 16).to(HALF)
    ops.rope_and_store(*placed(qkv), None, KVPages(pages, 0, 16))
    out = ops.attend(placed(qkv[0]), KVPages(pages, 0, 16), 0.25)
    run(ops, [Chunk([0] * 3, 0, [[4]], None)])
    assert same_bits(pages[4].view(2, PAGE_TOKENS, 16)[:, :3], qkv[1:])
    assert_close(out, reference.attend(*qkv, 16, 0.25), roundings=2)
