"""The choice of experts for each row. Each choice is one pass over the row, with no sort and no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from greenroom.kernels.operations.experts import Choices, Routing
from greenroom.kernels.triton.recorder import Recorder

_BLOCK_ELEMENTS = 512


def route(
    recorder: Recorder, logits: Tensor, routing: Routing, correction: Tensor | None, scales: Tensor | None
) -> Choices:
    rows, experts = recorder.rows_of(logits), logits.shape[1]
    chosen, weights = (recorder.new(rows, routing.top, dtype) for dtype in (torch.int32, torch.float32))
    columns = triton.next_power_of_2(experts)
    height = max(1, _BLOCK_ELEMENTS // columns)
    recorder.launch(
        _route,
        lambda size: (triton.cdiv(size.of(rows), height),),
        recorder.activations(logits, rows),
        recorder.vector(correction, experts),
        recorder.vector(scales, experts),
        chosen,
        weights,
        float(routing.scale),
        EXPERTS=experts,
        TOP=routing.top,
        SIGMOID=routing.score == "sigmoid",
        NORMALIZE=routing.normalize,
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
        GROUP_BEST=routing.group_best,
        ROWS=height,
        COLUMNS=columns,
    )
    return Choices(chosen, weights, experts)


@triton.jit
def _route(
    logits, correction, scales, chosen_experts, chosen_weights, scale,
    EXPERTS: tl.constexpr, TOP: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr, GROUP_BEST: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = (row < tl.load(logits.rows)) & (expert < EXPERTS)
    keys = tl.load(logits.data + row * logits.stride + expert, inside, 0.0)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-keys))
    else:
        scores = tl.where(inside, tl.exp(keys - _peak(keys, inside)), 0.0)
        scores /= tl.sum(scores, 1, keep_dims=True)
    if correction is not None:
        keys = scores + tl.load(correction + expert, expert < EXPERTS, 0.0)
    keys = _as_keys(keys)

    candidates = inside
    if TOP_GROUPS < GROUPS:
        group, group_keys = expert // (EXPERTS // GROUPS), tl.zeros_like(keys)
        for index in range(GROUPS):
            members = inside & (group == index)
            key = _peak(keys, members)
            if GROUP_BEST == 2:
                key += _peak(keys, members & ~_best(keys, members, expert, 1))
            group_keys = tl.where(members, _as_keys(key), group_keys)
        candidates = _best(group_keys, inside, group, TOP_GROUPS)
    chosen = _best(keys, candidates, expert, TOP)

    if NORMALIZE:
        scores /= tl.sum(tl.where(chosen, scores, 0.0), 1, keep_dims=True) + 1e-20
    scores *= scale
    if scales is not None:
        scores *= tl.load(scales + expert, expert < EXPERTS, 0.0)
    choice = row * TOP + tl.cumsum(chosen.to(tl.int32), 1) - 1
    tl.store(chosen_experts + choice, expert, chosen)
    tl.store(chosen_weights + choice, scores, chosen)


@triton.jit
def _as_keys(numbers):
    """A NaN ranks first, so that every row has a best key, and so that it reaches the result, where it is noticed."""
    return tl.where(numbers == numbers, numbers, float("inf"))


@triton.jit
def _peak(keys, candidates):
    return tl.max(tl.where(candidates, keys, float("-inf")), 1, keep_dims=True)


@triton.jit
def _best(keys, candidates, number, COUNT: tl.constexpr):
    """The candidates that have one of the best `COUNT` numbers. Of two with equal keys, the lower is better."""
    left = candidates
    for _ in range(COUNT):
        leaders = left & (keys == _peak(keys, left))
        left &= number != tl.min(tl.where(leaders, number, keys.shape[1]), 1, keep_dims=True)
    return candidates & ~left
