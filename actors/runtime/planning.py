"""From the operator's options, the model and the machine, to the sizes that a cast runs with."""

from collections.abc import Sequence
from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from greenroom.actors.runtime import cache_sizes, tier_sizes
from greenroom.actors.runtime.core import StartError
from greenroom.messages.config import Options
from greenroom.messages.control import Claim
from greenroom.messages.layout import Layout, Rank
from greenroom.messages.model import SLOTS_PER_SEAT, DeviceName, ModelInfo, Portion, pages_for
from greenroom.messages.plan import Plan
from greenroom.messages.speculation import Speculation

_HEADROOM_BYTES = 300 << 20  # For the actors that have yet to start, and the kernels' scratch memory.
_IMPORTS_BYTES = 300 << 20  # What a cast's understudies have already taken when it is planned.
_RANK_BYTES = 100 << 20  # For each further executor and its standby, which share the first's imports.
_POOLING_STEPS = 4  # Two in flight, and as much again that is admitted.
_SIZES = ("weight_bytes", "page_bytes", "slot_bytes")


class GpuBudget(NamedTuple):
    total_bytes: int
    available_bytes: int  # What other programs have left.
    executor_bytes: int  # What each executor needs beside the arena: its context, activations and graphs.
    numbers: tuple[int, ...] = (0,)  # The cast's GPUs. The sizes hold for each.


class Hardware(NamedTuple):
    cores: int
    available_bytes: int  # On the host.
    device: DeviceName = "cpu"
    lasting_arena: bool = True
    gpu: GpuBudget | None = None  # None where the arena is in the host's memory, as in Triton's interpreter.
    allowed_bytes: int = 1 << 62  # This model's part of the server's memory budget.


def least_of(ranks: Sequence[Hardware]) -> Hardware:
    """What every one of a cast's ranks has."""
    first, gpus = ranks[0], [rank.gpu for rank in ranks if rank.gpu]
    return first._replace(
        available_bytes=min(rank.available_bytes for rank in ranks),
        lasting_arena=all(rank.lasting_arena for rank in ranks),
        gpu=first.gpu
        and first.gpu._replace(
            total_bytes=min(gpu.total_bytes for gpu in gpus),
            available_bytes=min(gpu.available_bytes for gpu in gpus),
            executor_bytes=max(gpu.executor_bytes for gpu in gpus),
        ),
    )


def add_up(ranks: Sequence[ModelInfo], own: Rank) -> ModelInfo:
    """One cast's model, from what each rank of the layout found. Replicas that share experts get one digest."""
    if len(ranks) == 1:
        return ranks[0]
    if len({(info.kernel_path, info.kernel_build) for info in ranks}) > 1:
        raise StartError("the ranks of a layout need GPUs of one kind: choose those with CUDA_VISIBLE_DEVICES")
    cast = [info for info, rank in zip(ranks, own.layout.all_ranks, strict=True) if rank.replica == own.replica]
    digests = "".join(info.weights_digest for info in ranks)
    return replace(
        cast[0],
        **{name: sum(getattr(info, name) for info in cast) for name in _SIZES},
        weights_digest=digests and blake2b(digests.encode(), digest_size=16).hexdigest(),
        shares=tuple(Portion(one.weight_bytes, one.page_bytes, one.slot_bytes, one.weights_digest) for one in cast),
    )


def make_claim(options: Options, whole: ModelInfo, hardware: Hardware) -> Claim:
    model = _in_one_memory(whole, hardware)
    available_bytes, overhead_bytes = _room(options, model, hardware)
    context_tokens = min(_context_tokens(options, model), model.context_tokens)
    cache_bytes = options.kv_cache_memory_bytes or cache_sizes.least_bytes(model, context_tokens)
    host_tier_bytes = 0 if hardware.gpu else tier_sizes.host_bytes(options, model)
    spoken_for_bytes = 0 if hardware.gpu else host_tier_bytes + _IMPORTS_BYTES
    fixed_bytes = model.weight_bytes + overhead_bytes + spoken_for_bytes
    gpus = hardware.gpu.numbers if hardware.gpu else ()
    return Claim(fixed_bytes, cache_bytes, available_bytes + spoken_for_bytes, gpus, host_tier_bytes)


def make_plan(options: Options, folder: Path, whole: ModelInfo, tokenizer_digest: str, hardware: Hardware) -> Plan:
    model, layout = _in_one_memory(whole, hardware), options.layout
    context_tokens = _context_tokens(options, model)
    if context_tokens > model.context_tokens:
        most_tokens = model.context_tokens - model.source_tokens
        raise StartError(f"--max-model-len {options.max_model_len} is past the model's context of {most_tokens}")
    threads, on_gpu = options.threads or hardware.cores, hardware.device != "cpu"
    usual_step_tokens = 4096 if on_gpu else _cpu_step_tokens(model, threads * layout.tensor)
    step_tokens = options.max_num_batched_tokens or usual_step_tokens
    sequences = options.max_num_seqs or (256 if on_gpu else 64)
    shapers = (version("greenroom"), model.kernel_build, model.weights_digest, tokenizer_digest, context_tokens)
    formats = (options.chat_template, options.tool_call_parser, options.reasoning_parser)
    spread = () if layout == Layout() else (layout,)
    digest = blake2b(repr((shapers, formats, model.fallback, *spread)).encode(), digest_size=6).hexdigest()
    number_types = (model.dtype, model.quantization, model.kv_coding and f"kv{model.kv_coding}")
    cache_bytes = _cache_bytes(options, model, context_tokens, sequences, hardware)
    if model.pooler and model.whole_tokens and not options.kv_cache_memory_bytes:  # No page outlasts its step.
        pages = len(model.cache_groups) * (_POOLING_STEPS * pages_for(step_tokens + context_tokens) + sequences)
        cache_bytes = min(cache_bytes, model.cache_bytes(pages, 0))
    kv_pages, state_slots = cache_sizes.divide(model, context_tokens, sequences, cache_bytes)
    seats = min(sequences, state_slots // SLOTS_PER_SEAT or sequences)
    return Plan(
        served_name=options.name,
        folder=str(folder),
        model=whole,
        context_tokens=context_tokens,
        kv_pages=kv_pages,
        state_slots=state_slots,
        step_tokens=step_tokens,
        step_sequences=min(seats, step_tokens),  # Every stream gets a token in every step.
        threads=threads,
        fingerprint="-".join(filter(None, ["gr", model.kernel_path, *number_types, digest])),
        # The others need the host within a step, and a pipeline's picks are on another GPU than its first stage.
        overlaps=on_gpu and not model.fallback and model.task == "generate" and layout.pipeline == 1,
        eviction_policy=options.cache_eviction_policy,
        retention_share=options.cache_retention_share,
        tiering=tier_sizes.plan_tiers(options, whole, (kv_pages, state_slots)),
        device=hardware.device,
        lasting_arena=hardware.lasting_arena,
        adapter_slots=min(options.max_loras, options.max_loras if options.lora_folder else len(options.lora_modules)),
        speculation=_speculation(options, model),
        step_patches=options.max_num_encoder_input_tokens or step_tokens,
        encoded_tokens=_encoded_tokens(options, model),
        layout=layout,
    )


def _in_one_memory(model: ModelInfo, hardware: Hardware) -> ModelInfo:
    """The host holds every rank's share. GPUs hold one each, and as many pages as fit beside the largest."""
    if not (hardware.gpu and model.shares):
        return model
    return replace(model, **{name: max(getattr(share, name) for share in model.shares) for name in _SIZES})


def _context_tokens(options: Options, model: ModelInfo) -> int:
    return model.source_tokens + options.max_model_len if options.max_model_len else model.context_tokens


def _cpu_step_tokens(model: ModelInfo, threads: int) -> int:
    """A step is short where streams wait on it, and otherwise long enough to hide the cost of its messages."""
    return min(max(64 * threads, 128 if model.task == "generate" else 1024), 2048)


def _encoded_tokens(options: Options, model: ModelInfo) -> int:
    """Two prompts may each be part of the way through a piece, and neither should have to encode it again."""
    senses = model.senses
    return max(options.encoder_cache_bytes // senses.token_bytes, 2 * senses.piece_tokens) if senses else 0


def _speculation(options: Options, model: ModelInfo) -> Speculation:
    """The default gives way to a model that can't verify drafts. What was asked for doesn't."""
    asked = options.speculative_config
    if model.task != "generate":
        if asked and asked.method != "none":
            raise StartError(f"--speculative-config: {model.architecture} is served to {model.task}, with no drafts")
        return Speculation("none")
    if all(group.kind != "recurrent" for group in model.cache_groups):
        return asked or Speculation()
    if asked and asked.method != "none":
        raise StartError(
            f"--speculative-config: {model.architecture} has recurrent layers, whose state can't give back a draft "
            f"that is turned down, so it can't use {asked.method}"
        )
    return Speculation("none")


def _cache_bytes(options: Options, model: ModelInfo, context_tokens: int, sequences: int, hardware: Hardware) -> int:
    context_bytes = cache_sizes.least_bytes(model, context_tokens)
    available_bytes, overhead_bytes = _room(options, model, hardware)
    spare_bytes = available_bytes - model.weight_bytes - overhead_bytes
    claim = make_claim(options, model, hardware)
    share_bytes = min(spare_bytes, hardware.allowed_bytes - claim.fixed_bytes)
    # The host's memory is shared with all else that runs there. A GPU's share is the server's own.
    usual_bytes = (
        share_bytes if hardware.gpu else cache_sizes.usual_bytes(model, context_tokens, sequences, share_bytes)
    )
    kv_bytes = options.kv_cache_memory_bytes or max(context_bytes, usual_bytes)
    if kv_bytes < context_bytes:
        raise StartError(
            f"a KV cache of {size(kv_bytes)} holds {cache_sizes.longest_context(model, kv_bytes)} tokens, but "
            f"one context of {context_tokens - model.source_tokens} needs {size(context_bytes)}: raise "
            "--kv-cache-memory-bytes or lower --max-model-len"
        )
    if kv_bytes > spare_bytes:
        advice = _way_to_fit(options, model, spare_bytes)
        if hardware.gpu and available_bytes < hardware.gpu.available_bytes:
            advice = f"raise --gpu-memory-utilization, or {advice}"
        if claim.host_tier_bytes:
            advice += f". {describe_host_tier(options, claim.host_tier_bytes)}"
        raise StartError(
            f"not enough {'GPU ' if hardware.gpu else ''}memory: the weights need {size(model.weight_bytes)}, the KV "
            f"cache {size(kv_bytes)} and the actors {size(overhead_bytes)}, but {size(available_bytes)} is available: "
            + advice
        )
    return kv_bytes


def _way_to_fit(options: Options, model: ModelInfo, spare_bytes: int) -> str:
    fitting_tokens = cache_sizes.longest_context(model, spare_bytes)
    if not fitting_tokens:
        advice = "free some memory or choose a smaller model"
    elif options.kv_cache_memory_bytes:
        advice = "lower --kv-cache-memory-bytes"
    else:
        advice = f"lower --max-model-len to at most {fitting_tokens}"
    # On a CPU, a float16 checkpoint runs in float32, and so needs twice the size of its files.
    return f"add --dtype bfloat16, or {advice}" if (model.dtype, options.dtype) == ("float32", "auto") else advice


def _room(options: Options, model: ModelInfo, hardware: Hardware) -> tuple[int, int]:
    """How many bytes the server may use, and how many of those go to neither the weights nor the cache."""
    if (host_tier_bytes := tier_sizes.host_bytes(options, model)) > hardware.available_bytes:
        cause = describe_host_tier(options, host_tier_bytes)
        raise StartError(f"not enough memory: {size(hardware.available_bytes)} is available. {cause}")
    encoded_bytes = _encoded_tokens(options, model) * model.senses.token_bytes if model.senses else 0
    if not (gpu := hardware.gpu):
        ranks_bytes = (options.layout.cast_ranks - 1) * _RANK_BYTES + options.layout.tensor * encoded_bytes
        return hardware.available_bytes - host_tier_bytes, _HEADROOM_BYTES + ranks_bytes
    share = 1.0 if options.kv_cache_memory_bytes else options.gpu_memory_utilization
    executors = 2 if hardware.lasting_arena else 1  # The second is the standby.
    overhead_bytes = executors * gpu.executor_bytes + model.cache_bytes(1, 1) + encoded_bytes
    return min(int(share * gpu.total_bytes), gpu.available_bytes), overhead_bytes


def describe_host_tier(options: Options, size_bytes: int) -> str:
    """For a refusal that it is part of the reason for."""
    if options.kv_offloading_size:
        return f"--kv-offloading-size takes {size(size_bytes)} for the host tier"
    return f"A replica that prefills takes {size(size_bytes)} to lend pages from, unless --kv-offloading-size is less"


def size(count_bytes: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count_bytes >> shift:
            return f"{count_bytes / (1 << shift):.1f} {unit}"
    return f"{count_bytes} bytes"
