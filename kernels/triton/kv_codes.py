"""Keys, values and latents as codes. Bits are moved with integer operations, so no chip needs fp8 or fp4 hardware.

A *run* is a page's 16 vectors of one kind, in int32 words: their codes, for nvfp4 the scales of their blocks, and then
their own scales. A word's even dimensions are in its low half and its odd ones in the high, so that one shift and one
mask make two neighbouring 16-bit floats.

A vector is its *levels* times its scale. Levels are exact in any dtype, and are finite whatever the bytes. They are
shrunk by a power of two to below 2, and scales grown to match, so that a scale times a weight stays in float16's range.
"""

import triton
import triton.language as tl

from greenroom.kernels.operations.kv_codes import BLOCK_DIMS
from greenroom.messages.model import PAGE_TOKENS

_PAGE = tl.constexpr(PAGE_TOKENS)
_BLOCK = tl.constexpr(BLOCK_DIMS)
_HALVES = tl.constexpr(0x10001)  # A 16-bit pattern times this is in both halves of a word.
_SIGNS = tl.constexpr(-0x7FFF8000)


@triton.jit
def store_coded(run, slot, x, live, DIM: tl.constexpr, CODING: tl.constexpr):
    """`x` is float32, with a vector in each row and zeros past `DIM`. `run`, `slot` and `live` are columns."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    BITS: tl.constexpr = 4 if CODING == "nvfp4" else 8
    LARGEST: tl.constexpr = 448.0 if CODING == "fp8" else 127.0 if CODING == "int8" else 6 * 448.0
    SHRINKING: tl.constexpr = 256.0 if CODING == "fp8" else 64.0 if CODING == "int8" else 2048.0
    peak = tl.max(tl.where(x == x, tl.abs(x), float("inf")), 1, keep_dims=True)
    scale = tl.div_rn(tl.maximum(peak, 2.0**-100), LARGEST)
    finite = peak < float("inf")
    x = tl.where(finite, tl.div_rn(x, scale), 0.0)
    if CODING == "fp8":
        codes, _ = _round(x, 4, 3)
    elif CODING == "int8":
        codes = (x + 1.5 * 2**23).to(tl.int32, bitcast=True) & 0xFF
    else:
        blocks, block = x.reshape(ROWS, COLUMNS // _BLOCK, _BLOCK), tl.arange(0, COLUMNS // _BLOCK)[None, :]
        scale_codes, scales = _round(tl.maximum(tl.div_rn(tl.max(tl.abs(blocks), 2), 6.0), 2.0**-6), 4, 3)
        tl.store(_block_scales(run, slot, DIM) + block, scale_codes, live & (block < DIM // _BLOCK))
        x = tl.div_rn(blocks, scales[:, :, None]).reshape(ROWS, COLUMNS)
        codes, _ = _round(tl.minimum(tl.maximum(x, -6.0), 6.0), 2, 1)
    index, word = tl.arange(0, COLUMNS)[None, :] % (32 // BITS), tl.arange(0, COLUMNS * BITS // 32)[None, :]
    words = tl.sum((codes << (index % 2 * 16 + index // 2 * BITS)).reshape(ROWS, COLUMNS * BITS // 32, 32 // BITS), 2)
    tl.store(run + slot * (DIM * BITS // 32) + word, words, live & (word < DIM * BITS // 32))
    scale = tl.where(finite, scale * SHRINKING, float("nan"))
    tl.store(_scales(run, DIM, CODING) + slot, scale.to(tl.int32, bitcast=True), live)


@triton.jit
def load_scales(run, slot, written, DIM: tl.constexpr, CODING: tl.constexpr):
    """0 where nothing is written, and NaN for a vector that wasn't finite."""
    return tl.load(_scales(run, DIM, CODING) + slot, written, 0).to(tl.float32, bitcast=True)


@triton.jit
def load_levels(
    run, slot, written, DIM: tl.constexpr, COLUMNS: tl.constexpr, CODING: tl.constexpr, DTYPE: tl.constexpr
):
    """A row for each vector, with zeros past `DIM`."""
    run, slot, written = run[:, None], slot[:, None], written[:, None]
    HALF: tl.constexpr = DTYPE if DTYPE.is_bf16() else tl.float16
    FRACTION: tl.constexpr = HALF.fp_mantissa_width
    LIFT: tl.constexpr = 2.0**112 if DTYPE.is_bf16() else 1.0  # From its exponents' bias to float16's.
    PER_WORD: tl.constexpr = 8 if CODING == "nvfp4" else 4
    word = tl.arange(0, COLUMNS // PER_WORD)[None, :]
    words = tl.load(run + slot * (DIM // PER_WORD) + word, written & (word < DIM // PER_WORD), 0)
    if CODING == "fp8":
        pairs = tl.interleave(_widen(words << 8, 4, 3, FRACTION), _widen(words, 4, 3, FRACTION))
        levels = _halves(pairs, HALF) * tl.full((), LIFT, HALF)
    elif CODING == "int8":  # In the fraction of 2.0, the low seven bits add to it. The sign doubles what is taken away.
        pairs, two = tl.interleave(words, words >> 8) << (FRACTION - 7), 0x4000 * _HALVES
        low, sign = pairs & (0x7F << (FRACTION - 7)) * _HALVES, pairs & (1 << FRACTION) * _HALVES
        levels = _halves(low | two, HALF) - _halves(sign | two, HALF)
    else:
        even = tl.interleave(_widen(words << 12, 2, 1, FRACTION), _widen(words << 4, 2, 1, FRACTION))
        odd = tl.interleave(_widen(words << 8, 2, 1, FRACTION), _widen(words, 2, 1, FRACTION))
        blocks = _halves(tl.interleave(even, odd), HALF).reshape(words.shape[0], COLUMNS // _BLOCK, _BLOCK)
        block = tl.arange(0, COLUMNS // _BLOCK)[None, :]
        codes = tl.load(_block_scales(run, slot, DIM) + block, written & (block < DIM // _BLOCK), 0).to(tl.int32)
        # They are never subnormal. This makes each 8 times its value, and times the lift.
        scales = ((codes & 0x7F) + ((2 * HALF.exponent_bias - 19) << 3)) << (FRACTION - 3)
        scales = scales.to(tl.int16).to(HALF, bitcast=True)
        levels = (blocks * scales[:, :, None]).reshape(words.shape[0], COLUMNS)
    return levels.to(DTYPE)


@triton.jit
def rotate_keys(keys, SPAN: tl.constexpr):
    """The Hadamard transform of each `SPAN` columns, with the reference's additions in the reference's order."""
    column = tl.arange(0, keys.shape[1])[None, :].broadcast_to(keys.shape)
    for bit in tl.static_range(_log2(SPAN)):
        other = tl.gather(keys, column ^ 1 << bit, 1)
        keys = other + tl.where(column & 1 << bit == 0, keys, -keys)
    return keys


@triton.jit
def rotate_queries(queries, SPAN: tl.constexpr):
    """The transform's inverse, so that they score rotated keys as they would have scored the keys."""
    shared = tl.arange(0, SPAN)[:, None] & tl.arange(0, SPAN)[None, :]
    for step in tl.static_range(3):  # The lowest bit becomes the parity of the lowest eight.
        shared ^= shared >> (1 << step)
    hadamard = tl.where(shared & 1 == 0, 1 / SPAN, -1 / SPAN).to(queries.dtype)
    spans = queries.reshape(queries.shape[0] * queries.shape[1] // SPAN, SPAN)
    return tl.dot(spans, hadamard, input_precision="ieee").to(queries.dtype).reshape(queries.shape)


@triton.constexpr_function
def _log2(number):
    return number.bit_length() - 1


@triton.jit
def _scales(run, DIM: tl.constexpr, CODING: tl.constexpr):
    return run + _PAGE * (DIM // 2 + DIM // _BLOCK if CODING == "nvfp4" else DIM) // 4


@triton.jit
def _block_scales(run, slot, DIM: tl.constexpr):
    return (run + _PAGE * DIM // 8).to(tl.pointer_type(tl.uint8)) + slot * (DIM // _BLOCK)


@triton.jit
def _round(x, EXPONENT: tl.constexpr, FRACTION: tl.constexpr):
    """The code of the nearest float with so many bits, and its magnitude. Adding a large number does the rounding."""
    LEAST: tl.constexpr = 129 - (1 << (EXPONENT - 1))  # The exponent of its subnormals, with float32's bias.
    bits = x.to(tl.int32, bitcast=True)
    exponent = tl.maximum(bits >> 23 & 0xFF, LEAST)
    large = ((exponent + 23 - FRACTION) << 23).to(tl.float32, bitcast=True)
    total = tl.abs(x) + large
    code = ((exponent - LEAST) << FRACTION) + (total.to(tl.int32, bitcast=True) & 0xFF)
    return code | (bits >> 31 & 1 << (EXPONENT + FRACTION)), total - large


@triton.jit
def _widen(words, EXPONENT: tl.constexpr, FRACTION: tl.constexpr, WIDE_FRACTION: tl.constexpr):
    """Moves the small float at the top of each half into a 16-bit float's fields, with no change of bias."""
    MASK: tl.constexpr = ((1 << (EXPONENT + FRACTION)) - 1) << (WIDE_FRACTION - FRACTION)
    return words & _SIGNS | words >> (15 - EXPONENT - WIDE_FRACTION) & MASK * _HALVES


@triton.jit
def _halves(pairs, HALF: tl.constexpr):
    return tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(HALF, bitcast=True)
