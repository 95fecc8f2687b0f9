"""From a checkpoint's folder to packed weights in the arena."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Callable, Container
from pathlib import Path
from typing import Literal

from msgspec.structs import replace
from torch import Tensor

from greenroom.kernels.device import Device, Memory
from greenroom.messages.config import QuantizationFlag
from greenroom.messages.layout import Rank
from greenroom.messages.model import KVCoding, ModelInfo, Precision
from greenroom.models import registry
from greenroom.models.config import Config, blinded, decode_options, parse_config, read_config, untied
from greenroom.models.dummy import DummyShards
from greenroom.models.errors import ModelError
from greenroom.models.family import Guest, Traits
from greenroom.models.heads.head import Mounted
from greenroom.models.manifest import Manifest
from greenroom.models.pooling.recipe import Recipe, find_recipe
from greenroom.models.quantized.catalog import Catalog
from greenroom.models.quantized.codings import Codings
from greenroom.models.quantized.registry import find_format, to_apply, with_quantization
from greenroom.models.quantized.sources import CodedSource
from greenroom.models.shards import DTYPES, Shards, StoredTensor
from greenroom.models.sources import Source, copy_all, find_codings, find_sources
from greenroom.models.weights import Matrix, WholeCopy

HEAD = "lm_head.weight"

AsHead = Callable[[bytes, Container[str]], bytes]  # Makes a head's config, from config.json and the tensors' names.


class Checkpoint:
    """A folder whose config and headers have been checked. Every fault in it is a `ModelError`."""

    def __init__(
        self,
        folder: Path,
        dtype: Literal["auto"] | Precision,
        quantization: QuantizationFlag | None = None,
        device: Device | None = None,
        *,
        kv_coding: KVCoding | None = None,
        dummy: bool = False,
        trust_code: bool = False,
        target: "Checkpoint | None" = None,
        as_head: AsHead | None = None,
        rank: Rank = Rank(),  # noqa: B008
    ) -> None:
        """One that drafts for a `target` is loaded with it, once given to its `add_draft`.

        The sizes and the digest in `info` are those of this rank's share.
        """
        self._draft: Checkpoint | None = None
        self._taps: tuple[int, ...] = ()
        self._target = target.blueprint if target else None
        self.device = device = device or registry.find_device()
        if dtype not in ("auto", *device.precisions):
            raise ModelError(f"--dtype {dtype} doesn't run on {device.path}, which has {', '.join(device.precisions)}")
        self.config_json = with_quantization(read_config(folder), folder)
        if not target:
            self.config_json = registry.with_pooling(self.config_json, folder)
        recipe = find_recipe(self.config_json)
        self._code_folder = folder if trust_code else None
        format = find_format(parse_config(self.config_json, Config).quantization_config)
        quantization = to_apply(quantization, format)
        if quantization not in (None, *device.quantizations):
            raise ModelError(
                f"--quantization {quantization} doesn't run on {device.path}: drop it, or use --device cpu"
            )
        self._shards = DummyShards(self.config_json) if dummy else Shards(folder, (recipe or Recipe()).folders)
        self._catalog = Catalog(format, self._shards) if format else None
        if as_head:
            self.config_json = as_head(self.config_json, self._catalog or self._shards)
        matrices = self._fit_config_to_tensors(pools=recipe is not None)
        codings: Codings = {}
        if self._catalog:
            declared = dict.fromkeys(source.weight for source in matrices)
            codings = find_codings(declared, self._shards, self._catalog, keep_float16=device.widens_float16)
        precision = self._stored_precision(matrices) if dtype == "auto" else dtype
        if quantization == "lossless" and precision != "bfloat16":
            raise ModelError(
                f"--quantization lossless packs bfloat16, not {precision}: drop it, or add --dtype bfloat16"
            )
        code = self._code_folder
        self.blueprint: registry.Blueprint = registry.build(
            self.config_json, precision, quantization, device, code, kv_coding, codings, self._target, rank
        )
        self.weights = self.blueprint.weights
        self._sources: list[Source | CodedSource] = []
        for weight in self.weights.declared:
            home = target if target and isinstance(weight, WholeCopy) else self
            self._sources += find_sources([weight], home._shards, home._catalog)
        self.info = _describe(self.blueprint, self._architecture)

    @property
    def manifest(self) -> Manifest:
        code_folder = str(self._code_folder) if self._code_folder else None
        codings, draft = dict(self.weights.codings), self._draft.manifest if self._draft else None
        table, rank = self.weights.table(), self.weights.share.rank
        return Manifest(self.info, self.config_json, table, code_folder, codings, draft, rank, self._taps)

    def add_draft(self, draft: "Checkpoint") -> None:
        """Every rank is given it, and the first alone holds it, whole. So drafting waits for no other rank."""
        if self.info.whole_group is None:
            raise ModelError(
                f"a draft's KV is kept beside that of full attention, and {self.info.architecture} has no such layer"
            )
        if draft.info.slot_bytes:
            raise ModelError(f"{draft.info.architecture} can't draft: its recurrent state can't take a guess back")
        if self.weights.share.rank.number:
            self._taps = draft.blueprint.model.taps if isinstance(draft.blueprint.model, Mounted) else ()
            return
        self._draft, both = draft, draft.info
        self.info = replace(self.info, weight_bytes=both.weight_bytes, page_bytes=both.page_bytes, draft=both)

    def load(self, memory: Memory, threads: int, on_progress: Callable[[float], None]) -> None:
        """Fills a new memory of `info.weight_bytes`, and gives `info` its `weights_digest`."""
        memory.commit(threads, lambda share: on_progress(share / 2))
        own = self.weights.size_bytes / self.info.weight_bytes
        self._fill(memory.tensor, threads, lambda share: on_progress((1 + own * share) / 2))
        if self._draft:
            self._draft._fill(memory.tensor, threads, lambda share: on_progress((1 + own + (1 - own) * share) / 2))
            self.info = replace(self.info, draft=self._draft.info)

    def load_privately(self, threads: int, on_progress: Callable[[float], None] = lambda share: None) -> Memory:
        memory = self.device.store.allocate(self.info.weight_bytes)
        self.load(memory, threads, on_progress)
        return memory

    def _fill(self, memory: Tensor, threads: int, on_progress: Callable[[float], None]) -> None:
        self.weights.memory = memory
        try:
            copy_all(self._sources, threads, self._shards.largest_bytes, on_progress)
        finally:
            del self.weights.memory
        self.info = replace(self.info, weights_digest=self._digest())

    @property
    def _architecture(self) -> str:
        return registry.find_architecture(parse_config(self.config_json, Config))

    def _fit_config_to_tensors(self, *, pools: bool) -> list[Source | CodedSource]:
        """Where the two disagree on a vision tower or on a tied head, the tensors are right. Returns the matrices."""
        lacks_vision = isinstance(self._shards, Shards) and not self._shards.has_vision
        has_family = registry.has_family(self._architecture)  # The fallback's config is transformers'.
        if pools or (lacks_vision and has_family):
            self.config_json = blinded(self.config_json)
        matrices = self._find_matrices()
        if pools or not self._overlooks_a_head(matrices):
            return matrices
        self.config_json = untied(self.config_json)
        return self._find_matrices()

    def _find_matrices(self) -> list[Source | CodedSource]:
        code, target = self._code_folder, self._target
        weights = registry.build(self.config_json, "float32", None, self.device, code, target=target).weights
        own = (x for x in weights.declared if isinstance(x, Matrix) and not isinstance(x, WholeCopy))
        return list(find_sources(own, self._shards, self._catalog))

    def _overlooks_a_head(self, matrices: list[Source | CodedSource]) -> bool:
        """A fine-tune may train its head apart, and keep a config that ties it. transformers then uses the head."""
        if not isinstance(self._shards, Shards):
            return False
        codes = self._shards.look_up(self._catalog.codes_name(HEAD)) if self._catalog else None
        head = codes or self._shards.look_up(HEAD)
        used = {tensor for source in matrices for tensor in source.tensors.values() if isinstance(tensor, StoredTensor)}
        return head is not None and head not in used and not any(map(head.equals, used))

    def _stored_precision(self, matrices: list[Source | CodedSource]) -> Precision:
        """Goes by the plain matrices that are used, as a config's dtype may be missing or stale.

        Of a mix, the CPU loses nothing. A GPU takes the commonest, or a few wide matrices would double all the rest.
        """
        elements: Counter[str] = Counter()
        for source in matrices:
            if isinstance(source, Source):
                elements[str(DTYPES[source.tensor.dtype])] += math.prod(source.part.selected_shape)
        stored = {dtype for dtype, _ in elements.most_common(None if self.device.name == "cpu" else 1)}
        if self._catalog and (not stored or (self.device.widens_float16 and stored == {"torch.float16"})):
            return self.device.precisions[0]  # No matrix is held in it.
        return next((name for name in self.device.precisions if stored == {f"torch.{name}"}), "float32")

    def _digest(self) -> str:
        digest = hashlib.sha256(json.dumps(decode_options(self.config_json), sort_keys=True).encode())
        for name, tensor in {name: x for source in self._sources for name, x in source.tensors.items()}.items():
            digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
            digest.update(tensor.digest())
        digest.update("".join(held.orders_digest for held in self.weights.codings.values()).encode())
        return digest.hexdigest()[:16]


def _describe(blueprint: registry.Blueprint, architecture: str) -> ModelInfo:
    """All but the digest, which needs the weights to be read."""
    model, weights, cache = blueprint
    return ModelInfo(
        architecture=architecture,
        dtype=weights.precision,
        vocab_size=model.vocab_size,
        context_tokens=model.context_tokens,
        cache_groups=cache.describe(),
        weight_bytes=weights.size_bytes,
        page_bytes=cache.page_bytes,
        kernel_path=weights.device.path,
        kernel_build=weights.device.build,
        weights_digest="",
        quantization=weights.quantization,
        kv_coding=cache.coding,
        slot_bytes=cache.slot_bytes,
        short_rope_tokens=model.short_rope_tokens,
        fallback=model.software if isinstance(model, Guest) else None,
        **getattr(model, "traits", Traits())._asdict(),
    )
