"""A checkpoint loaded as the server loads it, and runners over it."""

import os
from contextlib import closing
from pathlib import Path

from greenroom.kernels.peers import Peers
from greenroom.models.loading import Checkpoint
from greenroom.models.registry import find_device
from greenroom.models.runner import Runner


class Arena:
    """`device="cuda"` is the Triton backend, which with no GPU runs in the interpreter."""

    def __init__(
        self,
        folder: Path,
        dtype: str = "auto",
        pages: int = 256,
        quantization: str | None = None,
        slots: int = 16,
        *,
        device: str = "cpu",
        kv_coding: str | None = None,
        dummy: bool = False,
        trust_code: bool = False,
        open_draft=None,
        peers: Peers | None = None,
    ) -> None:
        self.peers = peers = peers or Peers()
        settings = {"kv_coding": kv_coding, "dummy": dummy, "trust_code": trust_code, "rank": peers.rank}
        checkpoint = Checkpoint(folder, dtype, quantization, find_device(device), **settings)
        if open_draft:
            checkpoint.add_draft(open_draft(checkpoint))
        self.info, self.pages, self.slots = checkpoint.info, pages, slots
        self.progress = memoryview(bytearray(8))
        self._manifest, store, size_bytes = checkpoint.manifest, checkpoint.device.store, self.info.weight_bytes
        self._device = device
        self._fd = store.create("weights", size_bytes)
        with closing(store.map(self._fd, size_bytes, writable=True)) as memory:
            checkpoint.load(memory, 2, lambda _: None)
        store.seal(self._fd)
        self.weights = store.map(self._fd, size_bytes, writable=False)
        self.cache = store.allocate(self.info.cache_bytes(pages, slots))

    def __enter__(self) -> "Arena":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self._fd)

    def runner(self, **settings: int) -> Runner:
        defaults = {
            "kv_pages": self.pages,
            "state_slots": self.slots,
            "max_model_len": 2048,
            "max_step_tokens": 512,
            "threads": 2,
            "peers": self.peers,
        }
        device = find_device(self._device)
        return Runner(self._manifest, device, self.weights, self.cache, progress=self.progress, **defaults | settings)

    def fill_kv_with_nan(self) -> None:
        self.cache.tensor[: self.info.cache_bytes(self.pages, self.slots)] = 0xFF


def digest_of(checkpoint, threads=1):
    checkpoint.load_privately(threads)
    return checkpoint.info.weights_digest
