"""A checkpoint loaded as the supervisor loads it, and runners over it."""

import fcntl
import os
from pathlib import Path

from greenroom.models.loading import Checkpoint
from greenroom.models.runner import Runner


class Arena:
    def __init__(
        self, folder: Path, dtype: str = "auto", pages: int = 256, quantization: str | None = None, slots: int = 16
    ) -> None:
        checkpoint = Checkpoint(folder, dtype, quantization)
        self.info, self.pages, self.slots = checkpoint.info, pages, slots
        self.progress = memoryview(bytearray(8))
        self.weights_fd, self.kv_fd = os.memfd_create("weights", os.MFD_ALLOW_SEALING), os.memfd_create("kv")
        checkpoint.load(self.weights_fd, 2, lambda _: None)
        fcntl.fcntl(self.weights_fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE)
        os.ftruncate(self.kv_fd, self.info.cache_bytes(pages, slots))

    def __enter__(self) -> "Arena":
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.weights_fd)
        os.close(self.kv_fd)

    def runner(self, **settings: int) -> Runner:
        defaults = {
            "weights_fd": self.weights_fd,
            "kv_fd": self.kv_fd,
            "kv_pages": self.pages,
            "state_slots": self.slots,
            "max_model_len": 2048,
            "max_step_tokens": 512,
            "threads": 2,
        }
        return Runner(progress=self.progress, **defaults | settings)

    def fill_kv_with_nan(self) -> None:
        os.pwrite(self.kv_fd, b"\xff" * self.info.cache_bytes(self.pages, self.slots), 0)
