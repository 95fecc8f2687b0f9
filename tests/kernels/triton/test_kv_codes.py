import pytest
import torch
import triton
import triton.language as tl

from greenroom.kernels.operations import KVPages
from greenroom.kernels.operations.kv_codes import vector_bytes
from greenroom.kernels.operations.latent import LatentPages
from greenroom.kernels.reference import latent as reference
from greenroom.kernels.reference.kv_codes import rotate, round_vectors
from greenroom.kernels.step import Chunk
from greenroom.kernels.triton.kv_codes import load_levels, load_scales
from greenroom.messages.model import PAGE_TOKENS
from tests.kernels.triton.programs import DEVICE, HALF, assert_close, placed, program, run, same_bits

CODINGS = ["fp8", "int8", "nvfp4"]
DIM = 192


@triton.jit
def _read(run, levels, scales, DIM: tl.constexpr, CODING: tl.constexpr):
    slot = tl.arange(0, 16)
    run, written = run + 0 * slot, slot >= 0
    block = load_levels(run, slot, written, DIM, 256, CODING, levels.dtype.element_ty)
    tl.store(levels + slot[:, None] * 256 + tl.arange(0, 256)[None, :], block)
    tl.store(scales + slot, load_scales(run, slot, written, DIM, CODING))


def read(run_bytes, coding, dtype):
    levels, scales = torch.empty(16, 256, dtype=dtype, device=DEVICE), torch.empty(16, 1, device=DEVICE)
    _read[(1,)](run_bytes.view(torch.int32), levels, scales, DIM, coding)
    return levels.cpu().float(), scales.cpu()


def junk(*shape):
    return placed(torch.randint(256, shape, dtype=torch.uint8))


@pytest.mark.parametrize("coding", CODINGS)
def test_keys_and_values_come_back_exactly_as_the_reference_rounds_them(coding, dtype):
    x = torch.randn(16, DIM) * 10 ** torch.linspace(-4, 3, 16)[:, None]
    x[1] = 0
    x[2] *= 2.0 ** -torch.linspace(-10, 20, DIM)  # Subnormal codes, and blocks with the least scale.
    x[3] = torch.arange(DIM) % 64 / 2 - 16  # Ties, once the peak makes the scale a power of two.
    x[3, 0] = {"fp8": 448, "int8": 127, "nvfp4": 21}[coding]
    x, pages = x.to(dtype), junk(1, 1, 2 * PAGE_TOKENS * vector_bytes(coding, DIM))
    ops = program(16, dtype)
    ops.rope_and_store(*[placed(x)] * 3, None, KVPages(pages, 0, DIM, coding=coding))
    run(ops, [Chunk([0] * 16, 0, [[0]], None)])
    for run_bytes, vectors in zip(pages.view(2, -1), (rotate(x, DIM), x), strict=True):
        levels, scales = read(run_bytes, coding, dtype)
        assert torch.equal(levels[:, :DIM] * scales, round_vectors(vectors, coding, DIM))
        assert not levels[:, DIM:].any()


@pytest.mark.parametrize("coding", CODINGS)
def test_any_bytes_are_finite_levels(coding):
    for run_bytes in (junk(PAGE_TOKENS * vector_bytes(coding, DIM)) for _ in range(2)):
        assert read(run_bytes, coding, HALF)[0].abs().max() <= 2
        assert read(run_bytes.fill_(255), coding, HALF)[0].abs().max() <= 2


@pytest.mark.parametrize("coding", CODINGS)
def test_latent_attention_reads_codes_with_the_same_bits_in_any_step(coding):
    heads, widths, tokens = 3, (48, 16), 5
    queries, history = ([torch.randn(tokens, count * width).to(HALF) for width in widths] for count in (heads, 1))
    history[0][-1, 0] = torch.inf
    pages = junk(2, PAGE_TOKENS * sum(vector_bytes(coding, width) for width in widths))
    ops, cache = program(tokens, HALF), LatentPages(pages, 0, *widths, coding)
    rows = [placed(x) for x in (*queries, *history)]
    ops.latent.store(*rows[2:], cache)
    out = ops.latent.attend(*rows[:2], cache, 0.3)
    run(ops, [Chunk([0] * tokens, 0, [[1]], None)])
    whole = out.to("cpu", copy=True)
    rounded = [round_vectors(x[:-1], coding, x.shape[1]) for x in history]
    assert_close(whole[:-1], reference.attend(*(x[:-1] for x in queries), *rounded, 0.3), roundings=4)
    assert whole[-1].isnan().all()
    for x in rows:
        x[0] = x[3]
    run(ops, [Chunk([0], 3, [[1]], None)])  # Split.
    assert same_bits(out[0], whole[3])
