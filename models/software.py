"""Which code computes a model, more exactly than a version says, for KV that outlives the server."""

import platform
from hashlib import blake2b
from pathlib import Path

import numpy as np
import torch

from greenroom.kernels import device


def software_digest() -> str:
    """The libraries count too: they work out RoPE's tables, and convert the weights."""
    digest = blake2b(repr((torch.__version__, np.__version__, platform.libc_ver())).encode(), digest_size=8)
    for module in (__file__, device.__file__):
        for source in sorted(Path(module).parent.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()
