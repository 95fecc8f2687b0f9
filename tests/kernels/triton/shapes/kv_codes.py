from tests.kernels.triton.shapes import activations, core, latent, untouched


def llama_8b(ops, coding):
    core.attention(ops, activations(ops, 6144), 32, 8, 128, ops.rope_angles(untouched(64)), coding=coding)


def record_fp8_kv(ops):
    llama_8b(ops, "fp8")


def record_int8_kv(ops):
    llama_8b(ops, "int8")


def record_nvfp4_kv(ops):
    llama_8b(ops, "nvfp4")


def record_other_heads_kv(ops):
    """Gemma 4's, and Phi-3's, whose blocks don't fill a word."""
    core.attention(ops, activations(ops, 40 * 512), 32, 4, 512, None, coding="fp8")
    core.attention(ops, activations(ops, 14 * 96), 10, 2, 96, None, coding="nvfp4")


def record_latent_kv(ops):
    latent.attention(ops, 128, "fp8")
    latent.attention(ops, 16, "nvfp4")
