from greenroom.kernels.operations.codes import Coding
from greenroom.kernels.operations.experts import ExpertMlps, Routing
from greenroom.messages.layout import Layout, Rank
from tests.kernels.triton.shapes import matrix
from tests.kernels.triton.shapes.experts import projections

RANK = Rank(Layout(2, 1, 2, whole_experts=True), replica=1, slice=1)


def record_ranks(ops):
    """Qwen3-30B-A3B's shapes. Its experts are sliced, and then dealt as GPTQ with act-order."""
    width, inner, entries, act_order = 2048, 768, [75_968] * 2, Coding("uint4", 128, "float16", True, reordered=True)
    x = ops.ranks.embed(vocabulary := matrix(ops, entries[1], width), entries)
    choices = ops.experts.route(x, matrix(ops, 128, width), Routing(8))
    sliced = projections(ops, 128, inner, width), projections(ops, 128, width // 2, inner)
    ops.ranks.mix_sliced(x, choices, ExpertMlps(*sliced, "silu"), [inner // 2] * 2, [width // 2] * 2, add_to=x)
    dealt = projections(ops, 32, 2 * inner, width, act_order), projections(ops, 32, width, inner, act_order)
    ops.ranks.mix_dealt(x, choices, ExpertMlps(*dealt, "silu"), [32] * 4, add_to=x)
    ops.ranks.sample(ops.keep_sampled(x), vocabulary, entries)
