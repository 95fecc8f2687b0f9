"""Weights and KV pages, in memory that belongs to descriptors and so outlives any executor."""

from typing import NamedTuple


class Arena(NamedTuple):
    """The loader makes these, the supervisor keeps them, and each executor is sent copies.

    They are memfds, except that a GPU's driver makes the last two. Holding one takes no context on the GPU.
    """

    manifest_fd: int
    weights_fd: int
    kv_fd: int
