from greenroom.kernels.operations.latent import LatentPages
from tests.kernels.triton.shapes import activations, matrix, pages


def attention(ops, heads, coding=None):
    cache = LatentPages(pages(ops, coding, [512, 64]), 0, 512, 64, coding)
    queries, rotary_queries = activations(ops, heads * 192).split([heads * 128, heads * 64], 1)
    ops.latent.store(activations(ops, 512), activations(ops, 576)[:, 512:], cache)
    queries = ops.latent.project_heads(queries, matrix(ops, heads * 512, 128), 512)
    ops.latent.project_heads(ops.latent.attend(queries, rotary_queries, cache, 0.1), matrix(ops, heads * 128, 512), 128)


def record_deepseek_v3(ops):
    attention(ops, 128)


def record_deepseek_lite(ops):
    attention(ops, 16)
