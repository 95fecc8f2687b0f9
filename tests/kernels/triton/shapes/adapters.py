from greenroom.kernels.operations.experts import Routing
from tests.kernels.triton.shapes import activations, matrix
from tests.kernels.triton.shapes.experts import mixture


def record_llama_8b_adapters(ops):
    ops.adapters.slots = 8
    for outputs, inputs in (6144, 4096), (2 * 14_336, 4096), (4096, 14_336):
        ops.matmul(activations(ops, inputs), matrix(ops, outputs, inputs))


def record_other_adapters(ops):
    """On heads, on Qwen3-30B's experts, and on a head of odd sizes with a softcap."""
    ops.adapters.slots = 8
    ops.latent.project_heads(activations(ops, 16 * 128), matrix(ops, 16 * 512, 128), 512)
    mixture(ops, Routing(8), 128, 2048, 768)
    ops.sample(ops.keep_sampled(activations(ops, 1001)), matrix(ops, 1001, 1001), None, 30.0)
