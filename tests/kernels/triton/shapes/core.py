from greenroom.kernels.operations import KVPages
from tests.kernels.triton.shapes import activations, matrix, pages, untouched


def attention(ops, qkv, heads, kv_heads, dim, angles, *reach, coding=None, **options):
    cache = KVPages(pages(ops, coding, [dim, dim], kv_heads), 0, dim, *reach, coding=coding)
    queries, keys, values = qkv.split([heads * dim, kv_heads * dim, kv_heads * dim], 1)
    ops.rope_and_store(queries, keys, values, angles, cache)
    return ops.attend(queries, cache, dim**-0.5, **options)


def record_llama_8b(ops):
    """Its matmuls use every tile of the table."""
    vocabulary, gain = matrix(ops, 128_256, 4096), untouched(4096)
    hidden, angles = ops.embed(vocabulary), ops.rope_angles(untouched(64))
    qkv = ops.matmul(ops.rms_norm(hidden, gain, 1e-5), matrix(ops, 6144, 4096))
    ops.matmul(attention(ops, qkv, 32, 8, 128, angles), matrix(ops, 4096, 4096), add_to=hidden)
    gate, up = ops.matmul(hidden, matrix(ops, 2 * 14_336, 4096)).chunk(2, 1)
    ops.matmul(ops.activate(gate, "silu", up), matrix(ops, 4096, 14_336), add_to=hidden)
    ops.sample(ops.keep_sampled(hidden), vocabulary)


def record_gemma_2_9b(ops):
    attended = attention(ops, activations(ops, 8192), 16, 8, 256, None, "sliding", 4096, softcap=50.0)
    ops.rms_norm(attended, untouched(256), 1e-6, span=256, add_to=activations(ops, 4096))
    ops.activate(attended, "gelu_tanh", attended)


def record_gemma_4_global(ops):
    attention(ops, activations(ops, 40 * 512), 32, 4, 512, ops.rope_angles(untouched(256)))


def record_gpt_oss(ops):
    attention(ops, activations(ops, 80 * 64), 64, 8, 64, None, "sliding", 128, sinks=untouched(64))


def record_odd_sizes(ops):
    """Phi-3's heads in groups of five, Llama 4's chunks, and a width that TMA can't load."""
    qkv = ops.scale_by_position(activations(ops, 14 * 96), 8192, 0.1)
    ops.rope(qkv, ops.rope_angles(untouched(2, 24)), 96)
    attention(ops, qkv, 10, 2, 96, None, "chunked", 8192)
    hidden = ops.layer_norm(ops.add(activations(ops, 1001), untouched(1001)), untouched(1001), untouched(1001), 1e-5)
    for kind in ("gelu", "relu", "relu2", "sigmoid"):
        hidden = ops.activate(hidden, kind)
    ops.sample(ops.keep_sampled(ops.multiply(hidden, 2.0)), matrix(ops, 1001, 1001), untouched(1001), 30.0)


def record_siglip(ops):
    """Patches of a width that TMA can't load, and heads of 72."""
    qkv = ops.matmul(ops.given(588), matrix(ops, 3 * 1152, 588), untouched(3 * 1152))
    attention(ops, qkv, 16, 16, 72, ops.given(72, exact=True))


def record_whisper(ops):
    attention(ops, activations(ops, 3 * 384), 6, 6, 64, None, "cross", 1500)


def record_eagle3(ops):
    both = ops.concatenate([activations(ops, 4096), activations(ops, 4096)])
    ops.guess(ops.keep_sampled(ops.matmul(both, matrix(ops, 4096, 8192))), matrix(ops, 32_000, 4096), untouched(32_000))
