"""Attention's softmax, in the one order that every kind of step follows.

Keys are cut at absolute positions into segments, and segments into tiles. Each segment is an online softmax from an
empty state, and segments are folded from left to right. A masked tile or an empty segment changes no bit, so a row
can't tell which rows share its block, nor whether one program or many took its segments.

A state is each row's greatest score (in powers of two), its sum of weights, and its weighted sum of values.
"""

import triton
import triton.language as tl

SEGMENT_TOKENS = 512
EMPTY = tl.constexpr(-1e30)  # With -inf, a row that has seen no key would compute inf - inf.
SUM_COLUMNS = tl.constexpr(16)  # The narrowest `tl.dot`.


@triton.jit
def add_tile(peak, totals, mixed, scores, gain, values, value_scales):
    """`scores * gain` are powers of two. Hidden keys have a score of -inf, and finite values and scales.

    `totals` has equal columns: the order of `tl.sum` would follow the block's layout, but that of `tl.dot` doesn't.
    """
    new_peak = tl.maximum(peak, tl.max(scores, 1) * gain)
    kept = tl.exp2(peak - new_peak)[:, None]
    weights = tl.exp2(tl.fma(scores, gain, -new_peak[:, None]))
    ones = tl.full((scores.shape[1], SUM_COLUMNS), 1.0, values.dtype)
    totals = tl.dot(weights.to(values.dtype), ones, totals * kept, input_precision="ieee")
    if value_scales is not None:
        weights *= value_scales[None, :]
    return new_peak, totals, tl.dot(weights.to(values.dtype), values, mixed * kept, input_precision="ieee")


@triton.jit
def fold(peak, total, mixed, next_peak, next_total, next_mixed):
    new_peak = tl.maximum(peak, next_peak)
    kept, taken = tl.exp2(peak - new_peak), tl.exp2(next_peak - new_peak)
    return new_peak, tl.fma(total, kept, next_total * taken), tl.fma(mixed, kept[:, None], next_mixed * taken[:, None])
