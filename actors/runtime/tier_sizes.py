"""How large the prefix cache's lower tiers are, and how much moves between them at a time."""

from greenroom.actors.runtime.core import StartError
from greenroom.messages.config import Options
from greenroom.messages.model import ModelInfo
from greenroom.messages.tiers import ReplicaRole, Tiering

_DISK_BYTES = 16 << 30
_BATCH_BYTES = 16 << 20  # A millisecond or so of a GPU's time, between two steps.
_LEAST_BATCHES = 4  # One from the device, one to the disk, one from the disk and one to the device.
_LENDING_BYTES = 1 << 30  # The host tier of a replica that prefills, unless it is given one.


def host_bytes(options: Options, model: ModelInfo) -> int:
    if _role(options, model) == "prefill" and not options.kv_offloading_size:
        return min(_LENDING_BYTES, options.kv_cache_memory_bytes or _LENDING_BYTES)
    return int((options.kv_offloading_size or 0) * (1 << 30))


def plan_tiers(options: Options, model: ModelInfo, pool_sizes: tuple[int, int]) -> Tiering:
    """The host's memory is divided between pages and slots as the device's is."""
    if options.kv_disk_bytes and not options.kv_disk_folder:
        raise StartError("--kv-disk-bytes needs --kv-disk-folder")
    role = _role(options, model)
    has_host = bool(options.kv_offloading_size) or role == "prefill"
    if not (has_host or options.kv_disk_folder or role):
        return Tiering()
    page_bytes, slot_bytes = model.page_bytes, model.slot_bytes
    batch_pages, batch_slots = (
        size and min(size, max(1, _BATCH_BYTES // unit_bytes))
        for size, unit_bytes in zip(pool_sizes, (page_bytes, slot_bytes), strict=True)
    )
    pages, slots = _LEAST_BATCHES * batch_pages, _LEAST_BATCHES * batch_slots
    if has_host:
        least_pages, least_slots = (size and _LEAST_BATCHES for size in pool_sizes)
        least_bytes = model.cache_bytes(least_pages, least_slots)
        spare_bytes = max(0, host_bytes(options, model) - least_bytes)
        if options.kv_offloading_size and host_bytes(options, model) < least_bytes:
            raise StartError(
                f"--kv-offloading-size is in GiB, and this model needs {least_bytes / (1 << 30):.2g} or more"
            )
        more_pages, more_slots = (size * spare_bytes // model.cache_bytes(*pool_sizes) for size in pool_sizes)
        pages, slots = least_pages + more_pages, least_slots + more_slots
    if role == "prefill":  # It has no streams to keep waiting, and a copy must keep up with a step of prompts.
        batch_pages = pages
    return Tiering(
        frames=(pages, slots),
        batches=(min(batch_pages, pages // _LEAST_BATCHES), min(batch_slots, slots // _LEAST_BATCHES)),
        host=has_host,
        disk_bytes=(options.kv_disk_bytes or _DISK_BYTES) if options.kv_disk_folder else 0,
        role=role,
    )


def _role(options: Options, model: ModelInfo) -> ReplicaRole | None:
    return None if model.pooler else options.role_of()  # A vector has no second token to decode.
