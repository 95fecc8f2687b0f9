"""From a checkpoint's folder to packed weights in the arena."""

import hashlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Literal

import msgspec

from greenroom.kernels.cpu.memory import HUGE_PAGE_BYTES, SharedMemory, private_memory, whole_huge_pages
from greenroom.kernels.cpu.paths import KERNEL_BUILD
from greenroom.messages.model import ModelInfo, Precision, Quantization
from greenroom.models import registry
from greenroom.models.config import Config, parse_config, read_config
from greenroom.models.errors import ModelError
from greenroom.models.manifest import Manifest, kernel_path
from greenroom.models.shards import Shards
from greenroom.models.sources import Piece, find_sources

DIGEST_SAMPLES = 4
DIGEST_SAMPLE_BYTES = 1024


class Checkpoint:
    """A folder whose config and headers have been checked. Every fault in it is a `ModelError`."""

    def __init__(
        self, folder: Path, dtype: Literal["auto", "bfloat16", "float32"], quantization: Quantization | None = None
    ) -> None:
        self._config_json = read_config(folder)
        config = parse_config(self._config_json, Config)
        architecture = registry.find_architecture(config)
        shards = Shards(folder)
        precision = _lossless_precision(shards) if dtype == "auto" else dtype
        model, self._weights, cache = registry.build(self._config_json, precision, quantization)
        self._sources = list(find_sources(self._weights.declared, shards))
        self._shard_bytes = shards.largest_bytes
        self.info = ModelInfo(
            architecture=architecture,
            dtype=precision,
            vocab_size=model.vocab_size,
            context_tokens=model.context_tokens,
            cache_groups=cache.describe(),
            weight_bytes=self._weights.size_bytes,
            page_bytes=cache.page_bytes,
            kernel_path=kernel_path(),
            kernel_build=KERNEL_BUILD,
            weights_digest=self._digest(),
            quantization=quantization,
            slot_bytes=cache.slot_bytes,
            short_rope_tokens=model.short_rope_tokens,
        )

    def load(self, weights_fd: int, threads: int, on_progress: Callable[[float], None]) -> None:
        """Fills an empty memfd. No mapping or thread outlives the call, so the caller may seal the memfd and fork."""
        size_bytes = whole_huge_pages(self.info.weight_bytes)
        try:
            os.ftruncate(weights_fd, size_bytes)
            with closing(SharedMemory(weights_fd, size_bytes, writable=True)) as memory:
                self._fill(memory, threads, on_progress)
            Manifest(self.info, self._config_json, self._weights.table()).append_to(weights_fd)
        except OSError as error:
            raise ModelError(f"can't load {size_bytes:,} bytes of weights: {error.strerror}") from None

    def _fill(self, memory: SharedMemory, threads: int, on_progress: Callable[[float], None]) -> None:
        pieces = [piece for source in self._sources for piece in source.pieces()]
        buffer_bytes = max(piece.size_bytes for piece in pieces)
        # Each thread holds a piece, and perhaps a rearranged copy. Together they must stay within a shard.
        threads = max(1, min(threads, self._shard_bytes // (2 * buffer_bytes)))
        worker = threading.local()

        def start_worker() -> None:
            worker.buffer = private_memory(buffer_bytes)

        def pack(piece: Piece) -> None:
            piece.copy(worker.buffer)

        self._weights.memory = memory.tensor
        pool = ThreadPoolExecutor(threads, initializer=start_worker)
        try:
            huge_pages = range(0, len(memory.tensor), HUGE_PAGE_BYTES)
            for done, _ in enumerate(pool.map(memory.allocate_huge_page, huge_pages), 1):
                on_progress(done / len(huge_pages) / 2)
            for done, _ in enumerate(pool.map(pack, pieces), 1):
                on_progress(0.5 + done / len(pieces) / 2)
        finally:
            pool.shutdown(cancel_futures=True)
            del self._weights.memory

    def _digest(self) -> str:
        digest = hashlib.sha256(msgspec.json.encode(msgspec.json.decode(self._config_json), order="sorted"))
        for name, tensor in {source.part.name: source.tensor for source in self._sources}.items():
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            digest.update(tensor.read_samples(DIGEST_SAMPLES, DIGEST_SAMPLE_BYTES))
        return digest.hexdigest()[:16]


def _lossless_precision(shards: Shards) -> Precision:
    """Goes by the tensors, as a config's dtype may be missing or stale. float16 fits in float32, not in bfloat16."""
    return "bfloat16" if shards.matrix_dtypes() == {"BF16"} else "float32"
