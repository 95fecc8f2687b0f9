"""What every device agrees on about a cache that holds codes. kernels/reference/kv_codes.py defines the rounding.

A vector is one token's key or value for one head, or its latent, or its rotary key. Each has a float32 scale of its
own, so that its bits depend on no other token.
"""

import math

from greenroom.messages.model import KVCoding

BLOCK_DIMS = 16  # A vector is a whole number of blocks. In nvfp4, each has an e4m3 scale under the vector's.


def vector_bytes(coding: KVCoding, dims: int) -> int:
    return 4 + (dims // 2 + dims // BLOCK_DIMS if coding == "nvfp4" else dims)


def rotation_dims(head_dim: int) -> int:
    """How many neighbouring dimensions of a head's key are mixed, so that no outlier uses up the codes' range."""
    return math.gcd(head_dim, 64)
