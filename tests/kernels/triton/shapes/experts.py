import torch

from greenroom.kernels.operations.experts import ClampedSwiglu, ExpertMlps, Projections, Routing
from tests.kernels.triton.shapes import activations, matrix, untouched


def projections(ops, experts, outputs, inputs, format=None, biased=False):
    one = matrix(ops, outputs, inputs, format)
    data = untouched(experts, len(one.data), dtype=torch.uint8)
    return Projections(data, *one[1:], untouched(experts * outputs) if biased else None)


def mixture(
    ops, routing, experts, width, inner, activation="silu", *, biased=False, weighs_input=False, format=None, **vectors
):
    x = activations(ops, width)
    choices = ops.experts.route(x, matrix(ops, experts, width), routing, **vectors)
    stacks = (projections(ops, experts, *shape, format, biased) for shape in ((2 * inner, width), (width, inner)))
    mlps = ExpertMlps(*stacks, activation, weighs_input)
    ops.experts.mix(x, choices, mlps, add_to=activations(ops, width))


def record_deepseek_v3_experts(ops):
    routing = Routing(8, "sigmoid", scale=2.5, groups=8, top_groups=4, group_best=2)
    mixture(ops, routing, 256, 7168, 2048, correction=untouched(256))


def record_gpt_oss_experts(ops):
    mixture(ops, Routing(4), 32, 2880, 2880, ClampedSwiglu(1.702, 7.0), biased=True, bias=untouched(32))


def record_odd_experts(ops):
    mixture(ops, Routing(1, normalize=False), 5, 1001, 333, "gelu_tanh", weighs_input=True, scales=untouched(5))
