"""From the operator's options, the model and the machine, to the sizes that a cast runs with."""

from hashlib import blake2b
from importlib.metadata import version
from pathlib import Path

from greenroom.actors.runtime import cache_sizes
from greenroom.actors.runtime.core import StartError
from greenroom.messages.config import Options, Plan
from greenroom.messages.model import SLOTS_PER_SEAT, ModelInfo

_HEADROOM_BYTES = 300 << 20  # For the actors that have yet to start, and the kernels' scratch memory.


def make_plan(
    options: Options, folder: Path, model: ModelInfo, tokenizer_digest: str, available_bytes: int, cores: int
) -> Plan:
    context_tokens = options.max_model_len or model.context_tokens
    if context_tokens > model.context_tokens:
        raise StartError(f"--max-model-len {context_tokens} is past the model's context of {model.context_tokens}")
    threads = options.threads or cores
    step_tokens = options.max_num_batched_tokens or min(max(64 * threads, 128), 2048)
    shapers = (version("greenroom"), model.kernel_build, model.weights_digest, tokenizer_digest, context_tokens)
    formats = (options.chat_template, options.tool_call_parser, options.reasoning_parser)
    digest = blake2b(repr((shapers, formats)).encode(), digest_size=6).hexdigest()
    cache_bytes = _cache_bytes(options, model, context_tokens, available_bytes)
    kv_pages, state_slots = cache_sizes.divide(model, context_tokens, options.max_num_seqs, cache_bytes)
    seats = min(options.max_num_seqs, state_slots // SLOTS_PER_SEAT or options.max_num_seqs)
    return Plan(
        served_name=options.served_model_name or options.model,
        folder=str(folder),
        model=model,
        context_tokens=context_tokens,
        kv_pages=kv_pages,
        state_slots=state_slots,
        step_tokens=step_tokens,
        step_sequences=min(seats, step_tokens),  # Every stream gets a token in every step.
        threads=threads,
        fingerprint="-".join(filter(None, ["gr", model.kernel_path, model.dtype, model.quantization, digest])),
    )


def _cache_bytes(options: Options, model: ModelInfo, context_tokens: int, available_bytes: int) -> int:
    context_bytes = cache_sizes.least_bytes(model, context_tokens)
    useful_bytes = cache_sizes.useful_bytes(model, context_tokens, options.max_num_seqs)
    spare_bytes = available_bytes - model.weight_bytes - _HEADROOM_BYTES
    usual_bytes = max(context_bytes, min(spare_bytes // 2, useful_bytes))
    kv_bytes = options.kv_cache_memory_bytes or usual_bytes
    if kv_bytes < context_bytes:
        raise StartError(
            f"a KV cache of {size(kv_bytes)} holds {cache_sizes.longest_context(model, kv_bytes)} tokens, but "
            f"one context of {context_tokens} needs {size(context_bytes)}: raise --kv-cache-memory-bytes or lower "
            "--max-model-len"
        )
    if kv_bytes > spare_bytes:
        flag = "--kv-cache-memory-bytes" if options.kv_cache_memory_bytes else "--max-model-len"
        raise StartError(
            f"not enough memory: the weights need {size(model.weight_bytes)}, the KV cache {size(kv_bytes)} and the "
            f"actors {size(_HEADROOM_BYTES)}, but {size(available_bytes)} is available: "
            + (f"lower {flag}" if spare_bytes > 0 else "free some memory or choose a smaller model")
        )
    return kv_bytes


def size(count_bytes: int) -> str:
    for shift, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count_bytes >> shift:
            return f"{count_bytes / (1 << shift):.1f} {unit}"
    return f"{count_bytes} bytes"
