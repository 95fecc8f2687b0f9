"""Runs steps over the arena's weights and KV pages."""

import os
from collections.abc import Callable, Sequence

from greenroom.kernels.cpu.memory import SharedMemory, whole_huge_pages
from greenroom.kernels.cpu.paths import KERNEL_BUILD
from greenroom.kernels.cpu.program import Program
from greenroom.kernels.step import ALL_RULED_OUT, NOT_FINITE, Chunk, Pick, StepLimits
from greenroom.models import registry
from greenroom.models.errors import ModelError
from greenroom.models.manifest import Manifest, kernel_path

__all__ = ["ALL_RULED_OUT", "NOT_FINITE", "Chunk", "Pick", "Runner"]


class Runner:
    """Only `run` touches the KV pages, so a standby can be built beside a live executor.

    `progress` is 8 bytes of a counter that rises while a step is computed, however long the step is.
    """

    def __init__(
        self,
        *,
        weights_fd: int,
        kv_fd: int,
        kv_pages: int,
        state_slots: int = 0,
        max_model_len: int,
        max_step_tokens: int,
        threads: int,
        progress: memoryview,
    ) -> None:
        manifest = Manifest.read(weights_fd)
        info, path = manifest.info, kernel_path()
        if (info.kernel_build, info.kernel_path) != (KERNEL_BUILD, path):
            raise ModelError(
                f"the arena was packed for kernel build {info.kernel_build} on {info.kernel_path}, "
                f"but this process runs build {KERNEL_BUILD} on {path}"
            )
        model, weights, cache = registry.build(manifest.config_json, info.dtype, info.quantization)
        if (weights.table(), cache.page_bytes) != (manifest.table, info.page_bytes):
            raise ModelError("the arena was laid out by another version of this model's code")
        cache_bytes = info.cache_bytes(kv_pages, state_slots)
        if not 0 < cache_bytes <= os.fstat(kv_fd).st_size:
            raise ValueError(f"the KV memory doesn't hold {kv_pages} pages of {info.page_bytes} bytes")

        self._weights = SharedMemory(weights_fd, whole_huge_pages(info.weight_bytes), writable=False)
        weights.memory = self._weights.tensor
        cache.memory = SharedMemory(kv_fd, cache_bytes, writable=True).tensor
        cache.slots = state_slots
        limits = StepLimits(tokens=max_step_tokens, positions=max_model_len)
        self._program = Program(path, limits, threads, progress)
        model(self._program)

    def run(self, chunks: Sequence[Chunk]) -> list[Pick | None]:
        """One forward pass, with a pick for each chunk that has `sampling` or `targets`. Raises `ValueError`."""
        return self._program.run(chunks)

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], list[Pick | None]]:
        picks = self.run(chunks)
        return lambda: picks

    def warm_up(self) -> None:
        """Spares the first step its page faults on the weights."""
        self._weights.warm_up()
