from greenroom.kernels.operations.codes import Coding
from greenroom.kernels.operations.experts import ClampedSwiglu, Routing
from tests.kernels.triton.shapes import activations, matrix
from tests.kernels.triton.shapes.experts import mixture


def record_int4_llama_8b(ops):
    vocabulary = matrix(ops, 128_256, 4096, "int8")
    inner = ops.matmul(hidden := ops.embed(vocabulary), matrix(ops, 2 * 14_336, 4096, "int4"))
    ops.matmul(inner[:, :14_336], matrix(ops, 4096, 14_336, "int4"), add_to=hidden)
    ops.sample(ops.keep_sampled(hidden), vocabulary)


def record_coded_checkpoints(ops):
    """GPTQ with act-order, W8A8, FP8 in blocks, and NVFP4."""
    for coding in (
        Coding("uint4", 128, "float16", True, reordered=True),
        Coding("uint8", 4096, "bfloat16", False),
        Coding("e4m3", 128, "float32", False),
        Coding("e2m1", 16, "e4m3", False),
    ):
        ops.matmul(activations(ops, 4096), matrix(ops, 4096, 4096, coding))


def record_mxfp4_experts(ops):
    coding = Coding("e2m1", 32, "e8m0", False)
    mixture(ops, Routing(4), 32, 2880, 2880, ClampedSwiglu(1.702, 7.0), biased=True, format=coding)


def record_odd_codes(ops):
    ops.matmul(activations(ops, 1001), matrix(ops, 333, 1001, Coding("uint8", 48, "float32", True)))
    ops.latent.project_heads(activations(ops, 16 * 128), matrix(ops, 16 * 512, 128, "int8"), 512)
