"""From a row of logits to a token. One program does a whole row, with one shape of block whatever the step.

Nothing is sorted. A token's `_order` is an integer that is greater the likelier the token is, and of equals the lower
its id, so each filter keeps the tokens from some order up.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from greenroom.kernels import noise
from greenroom.kernels.step import ALL_RULED_OUT, NOT_FINITE
from greenroom.kernels.triton.functions import LOG2_E, log1p
from greenroom.messages.sampling import MAX_TOP_LOGPROBS


class Settings(NamedTuple):
    """One sample's, in eight bytes each. A kernel gets, for each field, a pointer to the first sample's."""

    target: int = -1  # A known token to score.
    target_top: int = -1  # How many of the likeliest tokens to list beside it. Negative for no score.
    token_top: int = -1  # The same for the picked token.
    picks: int = 0  # Whether a token is wanted.
    seat: int = -1  # Where the device keeps it for a later step.
    noise_key: int = 0
    edits: int = 0  # Their address, if there are any.
    gain: float = 0.0  # log2(e) over the temperature. 0 is greedy.
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


MAX_VOCAB = 1 << 22

GOLDEN = tl.constexpr(noise.GOLDEN)
FIRST_MIXER = tl.constexpr(noise.FIRST_MIXER)
SECOND_MIXER = tl.constexpr(noise.SECOND_MIXER)

_FIELDS = tl.constexpr(len(Settings._fields))
_IDS = tl.constexpr(MAX_VOCAB)
_SCORES = tl.constexpr(1 + MAX_TOP_LOGPROBS)
_NOT_FINITE = tl.constexpr(NOT_FINITE)
_ALL_RULED_OUT = tl.constexpr(ALL_RULED_OUT)
_RULED_OUT = tl.constexpr(float("-inf"))
_ABOVE_ALL = tl.constexpr(MAX_VOCAB << 31)
_LEAST_FINITE = tl.constexpr(-0x7F800000 * MAX_VOCAB)  # The lowest order that a finite logit can have.


@triton.jit(do_not_specialize=["first"])
def edit(logits, first, vocab, settings, edited_offset, BLOCK: tl.constexpr):
    """Writes a row's edited logits `edited_offset` past the model's own.

    Edits are doubles: the numbers of mask bytes (-1 for no mask), of biases and of counts; the repetition, frequency
    and presence penalties; the first rival; the biased tokens and their biases, where -inf bans; the counted tokens and
    their counts. The mask's bytes follow.
    """
    sample = first + tl.program_id(0)
    address = tl.load(settings.edits + sample * _FIELDS, sample < tl.load(logits.rows), 0)
    if address != 0:
        header = address.to(tl.pointer_type(tl.float64))
        mask_bytes = tl.load(header).to(tl.int32)
        biases, counts = tl.load(header + 1).to(tl.int32), tl.load(header + 2).to(tl.int32)
        repetition, frequency, presence = tl.load(header + 3), tl.load(header + 4), tl.load(header + 5)
        rivals, biased = tl.load(header + 6).to(tl.int32), header + 7
        counted = biased + 2 * biases
        mask = (counted + 2 * counts).to(tl.pointer_type(tl.uint8))
        row = logits.data + tl.program_id(0) * logits.stride
        edited = row + edited_offset
        for start in range(0, vocab, BLOCK):
            token = start + tl.arange(0, BLOCK)
            bits = tl.load(mask + token // 8, token // 8 < mask_bytes, 0).to(tl.int32)
            allowed = ((bits >> token % 8 & 1) == 1) | (mask_bytes < 0)
            tl.store(edited + token, tl.where(allowed, tl.load(row + token, token < vocab), _RULED_OUT), token < vocab)
        tl.debug_barrier()
        for start in range(0, biases, 512):
            index = start + tl.arange(0, 512)
            at = edited + tl.load(biased + index, index < biases, 0.0).to(tl.int32)
            logit, bias = tl.load(at, index < biases, 0.0), tl.load(biased + biases + index, index < biases, 0.0)
            tl.store(at, tl.where(bias == _RULED_OUT, _RULED_OUT, _changed(logit, logit + bias)), index < biases)
        tl.debug_barrier()
        for start in range(0, counts, 512):
            index = start + tl.arange(0, 512)
            at = edited + tl.load(counted + index, index < counts, 0.0).to(tl.int32)
            logit, count = tl.load(at, index < counts, 0.0), tl.load(counted + counts + index, index < counts, 0.0)
            logit = _changed(logit, tl.where(logit > 0, logit / repetition, logit * repetition))
            logit = tl.where(count > 0, _changed(logit, logit - frequency * count - presence), logit)
            tl.store(at, logit, index < counts)
        if rivals > 0:
            tl.debug_barrier()
            _yield_to_rivals(edited, rivals, vocab, BLOCK)


@triton.jit(do_not_specialize=["first"])
def pick(logits, first, vocab, settings, edited_offset, token_ids, picks, seat_picks, BLOCK: tl.constexpr):
    sample = first + tl.program_id(0)
    if sample < tl.load(logits.rows):
        field = sample * _FIELDS
        own = logits.data + tl.program_id(0) * logits.stride
        row = own + (tl.load(settings.edits + field) != 0).to(tl.int32) * edited_offset
        peaks, leaders = tl.full((BLOCK,), _RULED_OUT, tl.float32), tl.full((BLOCK,), 0, tl.int32)
        finite = tl.full((BLOCK,), 1, tl.int1)
        for start in range(0, vocab, BLOCK):
            token = start + tl.arange(0, BLOCK)
            finite &= tl.abs(tl.load(own + token, token < vocab, 0.0)) < float("inf")
            logit = tl.load(row + token, token < vocab, _RULED_OUT)
            leaders = tl.where(logit > peaks, token, leaders)
            peaks = tl.where(logit > peaks, logit, peaks)
        peak = tl.max(peaks, 0)
        picked = tl.min(tl.where(peaks == peak, leaders, vocab), 0)
        gain = tl.load(settings.gain + field).to(tl.float32)
        if tl.min(finite.to(tl.int32), 0) == 0:
            picked = tl.full((), _NOT_FINITE, tl.int32)
        elif tl.load(settings.picks + field) == 0:
            picked = tl.full((), 0, tl.int32)
        elif peak == _RULED_OUT:
            picked = tl.full((), _ALL_RULED_OUT, tl.int32)
        elif gain > 0:
            weighing = peak, gain, tl.load(settings.min_p + field).to(tl.float32)
            picked = _draw(row, vocab, weighing, settings, field, token_ids, BLOCK)
        tl.store(picks + sample, picked)
        seat = tl.load(settings.seat + field)
        tl.store(seat_picks + seat, tl.maximum(picked, 0), seat >= 0)


@triton.jit(do_not_specialize=["first"])
def score(logits, first, vocab, settings, picks, scores, BLOCK: tl.constexpr):
    """The model's own logprobs: for a sample's target in one program, and for its pick in another."""
    sample, of_pick = first + tl.program_id(0), tl.program_id(1)
    if sample < tl.load(logits.rows):
        field, picked = sample * _FIELDS, tl.load(picks + sample)
        top = tl.where(of_pick == 1, tl.load(settings.token_top + field), tl.load(settings.target_top + field))
        chosen = tl.where(of_pick == 1, picked, tl.load(settings.target + field).to(tl.int32))
        if (top >= 0) & (chosen >= 0) & (picked != _NOT_FINITE):
            row, at = logits.data + tl.program_id(0) * logits.stride, (2 * sample + of_pick) * _SCORES
            order = _next_likeliest(row, vocab, tl.full((), _ABOVE_ALL, tl.int64), BLOCK)
            peak, own = tl.load(row + _token_of(order)), tl.load(row + chosen)
            totals, likelier = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.int32)
            for start in range(0, vocab, BLOCK):
                token = start + tl.arange(0, BLOCK)
                logit = tl.load(row + token, token < vocab, _RULED_OUT)
                totals += tl.exp2((logit - peak) * LOG2_E)
                likelier += (logit > own).to(tl.int32)
            log_total = tl.log(tl.sum(totals, 0).to(tl.float64))
            tl.store(scores.logprobs + at, own.to(tl.float64) - peak - log_total)
            tl.store(scores.tokens + at, 1 + tl.sum(likelier, 0))
            for place in range(1, 1 + tl.minimum(top.to(tl.int32), vocab)):
                if place > 1:
                    order = _next_likeliest(row, vocab, order, BLOCK)
                likely = _token_of(order)
                tl.store(scores.logprobs + at + place, tl.load(row + likely).to(tl.float64) - peak - log_total)
                tl.store(scores.tokens + at + place, likely)


@triton.jit
def _yield_to_rivals(row, rivals, vocab, BLOCK: tl.constexpr):
    """Rules out the tokens before `rivals`, if the rest are together likelier than each of them."""
    peaks, totals = tl.full((BLOCK,), _RULED_OUT, tl.float32), tl.full((BLOCK,), 0, tl.float32)
    for start in range(0, rivals, BLOCK):
        token = start + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.load(row + token, token < rivals, _RULED_OUT))
    peak = tl.max(peaks, 0)
    for start in range(rivals, vocab, BLOCK):
        token = start + tl.arange(0, BLOCK)
        totals += tl.exp2((tl.load(row + token, token < vocab, _RULED_OUT) - peak) * LOG2_E)  # Infinity will do.
    if tl.sum(totals, 0) > 1:
        for start in range(0, rivals, BLOCK):
            token = start + tl.arange(0, BLOCK)
            tl.store(row + token, _RULED_OUT, token < rivals)


@triton.jit
def _draw(row, vocab, weighing, settings, field, token_ids, BLOCK: tl.constexpr):
    """If a race's winner lies outside the nucleus, so do all the less likely, and the likelier race again.

    A token's noise is the same in each race, so the end is that of one race among the nucleus alone.
    """
    top_k, top_p = tl.load(settings.top_k + field).to(tl.int32), tl.load(settings.top_p + field).to(tl.float32)
    noise_key = tl.load(settings.noise_key + field).to(tl.uint64, bitcast=True)
    cut = tl.full((), _LEAST_FINITE, tl.int64)
    if top_k > 0:
        cut = _cut_for(row, vocab, top_k, BLOCK)
    wanted = tl.full((), 0, tl.float32)
    if top_p < 1:
        wanted = top_p * _weight_from(row, vocab, weighing, cut, BLOCK)
    winner = tl.full((), -1, tl.int32)
    while winner < 0:
        winner = _race(row, vocab, weighing, cut, noise_key, token_ids, BLOCK)
        if top_p < 1:
            cut = _order(tl.load(row + winner), winner) + 1
            ahead = _weight_from(row, vocab, weighing, cut, BLOCK)
            winner = tl.where((ahead > 0) & (ahead >= wanted), -1, winner)
    return winner


@triton.jit
def _cut_for(row, vocab, top_k, BLOCK: tl.constexpr):
    """An order that `top_k` tokens reach, or all that aren't ruled out, found by halving."""
    low, high = tl.full((), _LEAST_FINITE, tl.int64), tl.full((), _ABOVE_ALL, tl.int64)
    trial, kept = low, top_k + 1
    while kept > top_k:
        reached = tl.full((BLOCK,), 0, tl.int32)
        for start in range(0, vocab, BLOCK):
            token = start + tl.arange(0, BLOCK)
            reached += (_order(tl.load(row + token, token < vocab, _RULED_OUT), token) >= trial).to(tl.int32)
        count = tl.sum(reached, 0)
        enough = (count >= top_k) | (trial == low)
        low, high, kept = tl.where(enough, trial, low), tl.where(enough, high, trial), tl.where(enough, count, kept)
        trial = (low + high) >> 1
    return low


@triton.jit
def _race(row, vocab, weighing, cut, noise_key, token_ids, BLOCK: tl.constexpr):
    """Gumbel-max without the outer logarithm: the greatest weight over exponential noise wins."""
    bests, leaders = tl.full((BLOCK,), 0, tl.float32), tl.full((BLOCK,), 0, tl.int32)
    for start in range(0, vocab, BLOCK):
        token = start + tl.arange(0, BLOCK)
        token_id = token if token_ids is None else tl.load(token_ids + token, token < vocab, 0.0).to(tl.int32)
        pace = _weights(row, token, vocab, weighing, cut) / _exponential_noise(noise_key, token_id)
        leaders = tl.where(pace > bests, token, leaders)
        bests = tl.maximum(pace, bests)
    return tl.min(tl.where(bests == tl.max(bests, 0), leaders, vocab), 0)


@triton.jit
def _weight_from(row, vocab, weighing, cut, BLOCK: tl.constexpr):
    totals = tl.full((BLOCK,), 0, tl.float32)
    for start in range(0, vocab, BLOCK):
        totals += _weights(row, start + tl.arange(0, BLOCK), vocab, weighing, cut)
    return tl.sum(totals, 0)


@triton.jit
def _weights(row, token, vocab, weighing, cut):
    """Each token's probability over the likeliest token's, or 0 if it is cut."""
    peak, gain, min_p = weighing
    logit = tl.load(row + token, token < vocab, _RULED_OUT)
    weight = tl.exp2((logit - peak) * gain)
    return tl.where((weight >= min_p) & (_order(logit, token) >= cut), weight, 0.0)


@triton.jit
def _exponential_noise(key, token):
    """A winner's uniform number is near 0, where float32 keeps all the digits that matter."""
    x = key + (token + 1).to(tl.uint64) * GOLDEN
    x = (x ^ x >> 30) * FIRST_MIXER
    x = (x ^ x >> 27) * SECOND_MIXER
    uniform = (((x ^ x >> 31) >> 12).to(tl.float32) + 0.5) * 2.0**-52
    return -log1p(-tl.minimum(uniform, 1 - 2.0**-24))


@triton.jit
def _next_likeliest(row, vocab, below, BLOCK: tl.constexpr):
    bests = tl.full((BLOCK,), -_ABOVE_ALL, tl.int64)
    for start in range(0, vocab, BLOCK):
        token = start + tl.arange(0, BLOCK)
        order = _order(tl.load(row + token, token < vocab, _RULED_OUT), token)
        bests = tl.where((order < below) & (order > bests), order, bests)
    return tl.max(bests, 0)


@triton.jit
def _order(logit, token):
    bits = tl.where(logit == 0, 0.0, logit).to(tl.int32, bitcast=True)  # The two zeros are equal.
    return (bits ^ (bits >> 31 & 0x7FFFFFFF)).to(tl.int64) * _IDS + (_IDS - 1 - token)


@triton.jit
def _token_of(order):
    return _IDS - 1 - (order & _IDS - 1).to(tl.int32)


@triton.jit
def _changed(logit, double):
    """Keeps an edited logit finite, so that only a token that is ruled out has -inf, and no difference is NaN."""
    return tl.where(logit == _RULED_OUT, logit, tl.minimum(tl.maximum(double, -1e38), 1e38).to(tl.float32))
