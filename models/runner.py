"""Runs steps over the arena's weights and KV pages."""

from collections.abc import Callable, Sequence
from pathlib import Path

from greenroom.kernels.device import Device, Launcher, Memory, Picks
from greenroom.kernels.limits import StepLimits
from greenroom.kernels.operations import Operations
from greenroom.kernels.operations.adapters import PackedAdapter
from greenroom.kernels.peers import Peers
from greenroom.kernels.step import ALL_RULED_OUT, NO_ADAPTER, NOT_FINITE, Chunk, Pick
from greenroom.messages.model import NO_PAGE, pages_for
from greenroom.models import registry
from greenroom.models.adapters.resident import Resident
from greenroom.models.errors import ModelError
from greenroom.models.family import Model, Stager
from greenroom.models.heads.head import Mounted
from greenroom.models.layers.decoder import Decoder
from greenroom.models.manifest import Manifest
from greenroom.models.towers.gallery import Gallery, Supply
from greenroom.models.towers.studio import Studio
from greenroom.models.towers.tower import Perceiver

__all__ = ["ALL_RULED_OUT", "NOT_FINITE", "NO_ADAPTER", "Chunk", "PackedAdapter", "Pick", "Runner"]


class Runner:
    """Only a step touches the cache, so a standby can be built beside a live executor.

    With no `cache`, it has one of its own. `progress` is 8 bytes of a counter that rises while a step is computed,
    however long the step is. With a draft in the manifest, `draft` runs that, in the same memory.
    """

    def __init__(
        self,
        manifest: Manifest,
        device: Device,
        weights: Memory,
        cache: Memory | None = None,
        *,
        kv_pages: int,
        state_slots: int = 0,
        max_model_len: int,
        max_step_tokens: int,
        seats: int = 0,
        adapter_slots: int = 0,
        threads: int,
        progress: memoryview,
        target: registry.Blueprint | None = None,
        supply: Supply = Supply(),  # noqa: B008
        peers: Peers | None = None,
    ) -> None:
        self.info = info = manifest.info
        self.blueprint = blueprint = _rebuild(manifest, device, target)
        cache_bytes = info.cache_bytes(kv_pages, state_slots)
        cache = cache or device.store.allocate(cache_bytes)
        if not 0 < cache_bytes <= len(cache.tensor):
            raise ValueError(f"the KV memory doesn't hold {kv_pages} pages of {info.page_bytes} bytes")

        self._weights, self._cache = weights, cache
        blueprint.weights.memory = weights.tensor
        blueprint.cache.memory, blueprint.cache.slots = cache.tensor[:cache_bytes], state_slots
        self.limits = StepLimits(tokens=max_step_tokens, positions=max_model_len, seats=seats, adapters=adapter_slots)
        for index in blueprint.cache.absent_groups:  # Every stage gets the same chunks, with all their tables.
            kind, window = info.cache_groups[index].kind, info.cache_groups[index].window
            self.limits.use_group(index, state_slots if kind == "recurrent" else kv_pages, kind, window)
        self.draft: Runner | None = None
        if manifest.draft:
            self.draft = Runner(
                manifest.draft,
                device,
                weights,
                cache,
                kv_pages=kv_pages,
                max_model_len=max_model_len,
                max_step_tokens=max_step_tokens,
                seats=seats,
                threads=threads,
                progress=progress,
                target=blueprint,
            )
        self._program: Launcher
        if isinstance(blueprint.model, Stager):
            routines = device.routines(self.limits, info.dtype, threads, progress, peers)
            self._program, slots = blueprint.model.stage(routines), routines.adapters
        else:
            program = device.program(self.limits, info.dtype, threads, progress, peers)
            self._issue(blueprint.model, program, manifest.taps)
            self._program, slots = program, program.adapters
        self.adapters = Resident(blueprint.weights, slots)
        self._perceiver = model = blueprint.model if isinstance(blueprint.model, Perceiver) else None
        self._gallery: Gallery | None = None
        self._studio: Studio | None = None
        if model and info.senses and blueprint.weights.share.is_first:  # No later stage has the tower.
            rows, scratch = max(info.senses.piece_patches, supply.step_patches), model.tower.scratch
            self._studio = Studio(device, info.dtype, scratch, rows=rows, threads=threads, progress=progress)
            self._gallery = Gallery(model.tower.stage(self._studio), supply)
        self._announces = device.name == "cpu" and info.page_bytes > 0  # Only the host's memory has pages to ready.

    def warm_up(self) -> None:
        """Spares the first step all page faults on the weights, and any compiling."""
        self._weights.warm_up()
        self._program.prepare()
        if self._studio:
            self._studio.prepare()
        if self.draft:
            self.draft._program.prepare()

    def check(self, chunks: Sequence[Chunk]) -> None:
        """Raises what `launch` would for a bad chunk, for a rank that must know before the others begin."""
        self.adapters.check(chunks)
        self.limits.check(chunks)

    def encode(self, chunks: Sequence[Chunk]) -> None:
        """Does the part of `launch` that can fail for a piece of media, so that `launch` then won't."""
        if self._gallery:
            self._gallery.encodings_for(chunks)

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Picks]:
        """Starts a forward pass, and returns what waits for its picks. Raises `ValueError` for a bad chunk."""
        self.adapters.check(chunks)
        for chunk in chunks if self._announces else ():
            self._announce_pages(chunk)
        if self._perceiver:
            self._perceiver.feed(chunks, self._gallery.encodings_for(chunks) if self._gallery else {})
        return self._program.launch(chunks)

    def run(self, chunks: Sequence[Chunk]) -> Picks:
        return self.launch(chunks)()

    def _issue(self, model: Model, ops: Operations, taps: tuple[int, ...]) -> None:
        """A pass that a head drafts from also keeps hidden states, on the head's rank and on the other slices."""
        head = self.draft and self.draft.blueprint.model
        if isinstance(head, Mounted):
            head.issue_model(ops)
        elif taps and isinstance(model, Decoder):
            model.tapped(ops, taps)
        else:
            model(ops)

    def _announce_pages(self, chunk: Chunk) -> None:
        first, end = pages_for(chunk.start), pages_for(chunk.start + len(chunk.tokens))
        for group, table in zip(self.info.cache_groups, chunk.pages, strict=False) if first < end else ():
            for page in table[first:end] if group.kind != "recurrent" else ():
                if page != NO_PAGE:
                    self._cache.will_write(page * self.info.page_bytes, self.info.page_bytes)


def _rebuild(manifest: Manifest, device: Device, target: registry.Blueprint | None) -> registry.Blueprint:
    """The model that the arena was filled for. After a swap, the code that builds it may no longer agree."""
    info = manifest.info
    if (info.kernel_build, info.kernel_path) != (device.build, device.path):
        raise ModelError(
            f"the arena was packed for kernel build {info.kernel_build} on {info.kernel_path}, "
            f"but this process runs build {device.build} on {device.path}"
        )
    blueprint = registry.build(
        manifest.config_json,
        info.dtype,
        info.quantization,
        device,
        Path(manifest.code_folder) if manifest.code_folder else None,
        info.kv_coding,
        manifest.codings,
        target,
        manifest.rank,
    )
    if manifest.draft:
        blueprint.cache.page_bytes = info.page_bytes
    if (blueprint.weights.table(), blueprint.cache.page_bytes) != (manifest.table, info.page_bytes):
        raise ModelError("the arena was laid out by another version of this model's code")
    return blueprint
