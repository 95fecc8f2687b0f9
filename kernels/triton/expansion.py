"""Turns coded weights into floats with shifts and masks alone, so that no chip needs fp8 or fp4 hardware.

Each weight is its code's exact value times its group's scale, rounded once. Its row's scale is left for the sum.

Between the loads and the result, only constants may join in: no `tl.arange`, and no scalar. Triton then does all of it
in the registers from which the tensor cores read. Otherwise it takes every weight through shared memory once more.
"""

import triton
import triton.language as tl

from greenroom.kernels.triton import codes

_LINE_WORDS = tl.constexpr(codes.LINE_WORDS)
_TWICE = tl.constexpr(0x10001)  # Repeats a constant in both halves of a word.


@triton.jit
def expanded(words, coded, output, first, INPUTS: tl.constexpr, RAGGED: tl.constexpr, DTYPE: tl.constexpr):
    """[output, input], for whole lines from input `first`. Weights past a row's end are finite, and mean nothing."""
    # Pairs of 16-bit floats take half the instructions, so they do the scaling too if the scale loses nothing by it.
    IN_PAIRS: tl.constexpr = _holds(DTYPE, coded.scale)
    HALF: tl.constexpr = DTYPE if IN_PAIRS else tl.float16
    pairs = _pairs(words, coded, output, first, INPUTS, RAGGED)
    headers = _headers(words + coded.headers_at, coded, output, first, INPUTS, RAGGED)
    if coded.element == "e2m1" or coded.element == "e4m3":
        weights = _floats(pairs, coded.bits, HALF)
    else:
        weights = _integers(pairs, coded.bits, HALF)
        EXCESS: tl.constexpr = 1024 if HALF.is_fp16() else (128 if coded.bits == 4 else -128)
        if coded.zero_points:
            zeros = headers
            if coded.scale == "float32":
                zeros = _headers(words + coded.zeros_at, coded, output, first, INPUTS, RAGGED)
            weights -= _spread(((zeros >> 16).to(tl.float32) + EXCESS).to(HALF), INPUTS)
        elif EXCESS > 0:
            weights -= tl.full((1, 1), EXCESS + 2 ** (coded.bits - 1), HALF)
    if coded.scale != "row":
        weights *= _spread(_scales(headers, coded.scale).to(HALF if IN_PAIRS else tl.float32), INPUTS)
    return weights.to(DTYPE)


@triton.jit
def row_scales(words, coded, output):
    return tl.load(words + coded.row_scales_at + output).to(tl.float32, bitcast=True)


@triton.constexpr_function
def _holds(dtype, scale):
    if dtype.is_bf16():
        return scale in ("row", "bfloat16", "e4m3", "e8m0")
    return dtype.is_fp16() and scale in ("row", "float16", "e4m3")


@triton.constexpr_function
def _span(header_inputs, tile_inputs):
    """The longest equal runs of a tile's inputs that never cross from one header's into the next's."""
    return min(header_inputs & -header_inputs, tile_inputs)


@triton.jit
def _pairs(words, coded, output, first, INPUTS: tl.constexpr, RAGGED: tl.constexpr):
    """[output, pair of inputs]. Each half of a word has a code in its low bits, and other codes above that."""
    OUTPUTS: tl.constexpr = output.shape[0]
    LINES: tl.constexpr = INPUTS // coded.line_inputs
    # With the lines outermost, the eight outputs that a warp reads at once lie in different banks of shared memory.
    line, row_lines = first // coded.line_inputs + tl.arange(0, LINES), tl.cdiv(coded.inputs, coded.line_inputs)
    line = tl.minimum(line, row_lines - 1) if RAGGED else line
    start = tl.reshape(line[:, None] + output.to(tl.int64)[None, :] * row_lines, (LINES * OUTPUTS, 1)) * _LINE_WORDS
    loaded = tl.load(words + start + tl.arange(0, _LINE_WORDS)[None, :]).to(tl.uint32, bitcast=True)
    shifted = tl.reshape(_fields(loaded, 16 // coded.bits, coded.bits), (LINES, OUTPUTS, 4, 2, 2, 16 // coded.bits))
    return tl.reshape(tl.permute(shifted, (1, 0, 4, 5, 3, 2)), (OUTPUTS, INPUTS // 2))


@triton.jit
def _headers(table, coded, output, first, INPUTS: tl.constexpr, RAGGED: tl.constexpr):
    """[output, run of inputs]. Each has its group's header in its low bits."""
    HEADER_INPUTS: tl.constexpr = coded.header_groups * coded.group
    SPAN: tl.constexpr = _span(HEADER_INPUTS, INPUTS)
    start = first + tl.arange(0, INPUTS // SPAN) * SPAN
    start = tl.minimum(start, coded.inputs - 1) if RAGGED else start
    loaded = tl.load(table + (start // HEADER_INPUTS * coded.outputs)[None, :] + output[:, None])
    return _fields(loaded.to(tl.uint32, bitcast=True), coded.header_groups, 32 // coded.header_groups)


@triton.jit
def _fields(block, COUNT: tl.constexpr, BITS: tl.constexpr):
    """Each column becomes 1, 2 or 4, each shifted down by so many bits more than the one before."""
    if COUNT == 4:
        block = tl.interleave(block, block >> (2 * BITS))
    if COUNT > 1:
        block = tl.interleave(block, block >> BITS)
    return block


@triton.jit
def _halves(pairs, HALF: tl.constexpr):
    return _fields(pairs, 2, 16).to(tl.uint16).to(HALF, bitcast=True)


@triton.jit
def _integers(pairs, BITS: tl.constexpr, HALF: tl.constexpr):
    """Each code plus a constant. In a float16's 1024 and a bfloat16's 128, the last bit is worth 1."""
    if HALF.is_fp16():
        values = _halves(pairs & ((2**BITS - 1) * _TWICE) | (0x6400 * _TWICE), HALF)
    elif BITS == 4:
        values = _halves(pairs & (0xF * _TWICE) | (0x4300 * _TWICE), HALF)
    else:  # The eighth bit doesn't fit in the fraction. It lies over the exponent's last, and turns 256 into 128.
        values = _halves(pairs & (0x7F * _TWICE) | (0x4300 * _TWICE), HALF)
        values -= _halves(pairs & (0x80 * _TWICE) ^ (0x4380 * _TWICE), HALF)
    return values


@triton.jit
def _floats(pairs, BITS: tl.constexpr, HALF: tl.constexpr):
    """A code's fields go where the wider float has them, which leaves only the exponent's bias to correct."""
    EXPONENT: tl.constexpr = BITS // 2
    WIDER: tl.constexpr = 5 if HALF.is_fp16() else 8
    LOWEST: tl.constexpr = 16 - BITS - (WIDER - EXPONENT)
    signs = (pairs << (16 - BITS)) & (0x8000 * _TWICE)
    magnitudes = (pairs << LOWEST) & ((2 ** (BITS - 1) - 1) * 2**LOWEST * _TWICE)
    return _halves(signs | magnitudes, HALF) * tl.full((1, 1), 2.0 ** (2 ** (WIDER - 1) - 2 ** (EXPONENT - 1)), HALF)


@triton.jit
def _scales(headers, KIND: tl.constexpr):
    if KIND == "float16":
        scales = headers.to(tl.uint16).to(tl.float16, bitcast=True)
    elif KIND == "bfloat16":
        scales = (headers << 16).to(tl.float32, bitcast=True)
    elif KIND == "e8m0":  # Its least value is a subnormal.
        scales = tl.maximum((headers & 0xFF) << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif KIND == "e4m3":
        scales = ((headers & 0x80) << 24 | (headers & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120
    else:
        scales = headers.to(tl.float32, bitcast=True)
    return scales


@triton.jit
def _spread(block, COLUMNS: tl.constexpr):
    """Repeats each column, until there are so many."""
    repeated = tl.broadcast_to(block[:, :, None], (block.shape[0], block.shape[1], COLUMNS // block.shape[1]))
    return tl.reshape(repeated, (block.shape[0], COLUMNS))
