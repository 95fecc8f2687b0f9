import math

from greenroom.kernels.operations.recurrent import Decay, StateSlots
from tests.kernels.triton.shapes import activations, untouched


def slots(elements):
    return StateSlots(untouched(8, elements), 0)


def record_jamba(ops):
    x = ops.recurrent.convolve(activations(ops, 8192), untouched(4 * 8192), untouched(8192), slots(3 * 8192))
    keys, queries = activations(ops, 32).chunk(2, 1)
    ops.recurrent.selective_scan(x, x, keys, queries, untouched(16 * 8192), untouched(8192), slots(16 * 8192))


def record_codestral_mamba(ops):
    x, steps, keys, queries = activations(ops, 10_368).split([8192, 128, 1024, 1024], 1)
    decay, state = Decay(untouched(128), untouched(128)), slots(128 * 8192)
    ops.recurrent.grouped_scan(
        x, steps, keys, queries, decay, untouched(128), state, groups=8, step_range=(0, math.inf)
    )


def record_qwen3_next(ops):
    x, strengths, steps = activations(ops, 8256).split([8192, 32, 32], 1)
    x = ops.recurrent.convolve(x, untouched(4 * 8192), None, slots(3 * 8192))
    queries, keys, values = x.split([2048, 2048, 4096], 1)
    decay = Decay(untouched(32), untouched(32))
    ops.recurrent.delta_rule(values, steps, keys, queries, decay, strengths, slots(128 * 4096), groups=16)
