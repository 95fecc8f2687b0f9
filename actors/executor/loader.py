"""What is done once in a cast's life, by a process for each rank that then exits: sizing, and filling the arenas."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import structlog
from msgspec.structs import replace

from greenroom.actors.executor.arena import advising_on_memory
from greenroom.actors.executor.checkpoints import open_checkpoint
from greenroom.actors.executor.ranks import gather, gpus_of, meet, take_device, with_common_steps
from greenroom.actors.runtime.adapters import table_of
from greenroom.actors.runtime.arena import Arena
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.machine import available_bytes, usable_cores
from greenroom.actors.runtime.planning import GpuBudget, Hardware, add_up, least_of, make_claim, make_plan
from greenroom.actors.runtime.store import Store
from greenroom.kernels.device import Device, Memory, Picks
from greenroom.kernels.peers import Peers
from greenroom.kernels.step import Chunk
from greenroom.messages.control import Claim, Loading, Setup
from greenroom.messages.linears import LinearLayer
from greenroom.messages.model import ModelInfo
from greenroom.messages.plan import Plan
from greenroom.models import same_bits
from greenroom.models.adapters.peft import check_adapter
from greenroom.models.adapters.targets import describe
from greenroom.models.errors import ModelError
from greenroom.models.hub import tokenizer_digest
from greenroom.models.loading import Checkpoint
from greenroom.models.runner import Runner
from greenroom.models.software import software_digest
from greenroom.models.towers.gallery import Supply

log = structlog.get_logger()

PRIVATE_VARIABLE = "GREENROOM_PRIVATE_MEMORY"
_CPU_TRIAL_TOKENS = 128  # There only the fallback's own arithmetic is in doubt, and tokens are dear.
_CONTEXT_BYTES = 768 << 20  # The most that is put down to this process's own context. The rest is other programs'.


class _Agreeing(Runner):
    """Every rank gets the last one's picks, so all go through a trial alike with nobody to lead them."""

    def __init__(self, *arguments: Any, peers: Peers, **settings: Any) -> None:
        super().__init__(*arguments, peers=peers, **settings)
        self._gather = partial(gather, peers, kind=Picks)

    def run(self, chunks: Sequence[Chunk]) -> Picks:
        return self._gather(super().run(chunks))[-1]


def load(
    setup: Setup,
    board: Board,
    report: Callable[[Loading], None],
    claim: Callable[[Claim], int] = lambda claim: claim.available_bytes,
) -> tuple[Plan, Arena | None]:
    """`claim` waits until other models have made room, and returns how many bytes this cast may take.

    The ranks tell each other what they find, and so all come to the same plan.
    """
    options, folder = setup.options, Path(setup.folder)
    with advising_on_memory("loading the weights", "free some of it, or choose a smaller model"):
        device = take_device(setup, options.device)
        store = device.store
        checkpoint = open_checkpoint(options, folder, device, setup.rank)
        peers = meet(setup, device)
        own, info = checkpoint.info, _whole(checkpoint, peers)
        allowed_bytes = claim(make_claim(options, info, _survey_all(setup, device, peers)))
        hardware = _survey_all(setup, device, peers)._replace(allowed_bytes=allowed_bytes)
        tokenizer, lasting = tokenizer_digest(folder, code=options.trust_remote_code), hardware.lasting_arena
        plan = make_plan(options, folder, info, tokenizer, hardware)  # What can't fit is refused before the wait.
        linears = _check_adapters(setup, checkpoint, report) if plan.adapter_slots and not setup.rank.number else ()
        weights_fd = store.create("weights", own.weight_bytes) if lasting else -1
        weights = (
            store.map(weights_fd, own.weight_bytes, writable=True) if lasting else store.allocate(own.weight_bytes)
        )
        checkpoint.load(weights, plan.threads, lambda share: report(Loading(share)))
    plan_for = partial(make_plan, options, folder, _whole(checkpoint, peers), tokenizer)
    plan = with_common_steps(peers, plan_for(hardware))  # Only now is the weights' digest known.

    if info.fallback:
        report(Loading(1.0, f"{info.architecture} has no family here, so the fallback runs it, on {info.fallback}"))
    if device.name != "cpu":
        report(Loading(1.0, "Compiling the GPU kernels, which takes minutes the first time, and trying them"))
    if device.name != "cpu" or info.fallback:
        with advising_on_memory("trying a step", "lower --max-num-batched-tokens or --max-num-seqs"):
            passed, used_bytes = _try_out(checkpoint, weights, plan, board, peers)
        if passed:
            report(Loading(1.0, "The same-tokens check passed"))
        elif passed is not None and not setup.rank.number:
            log.warning("the same-tokens check failed, so answers may depend on the load", kernel_path=device.path)
        if hardware.gpu:
            executor_bytes = hardware.gpu.executor_bytes + max(gather(peers, used_bytes, int))
            hardware = hardware._replace(gpu=hardware.gpu._replace(executor_bytes=executor_bytes))
            plan = with_common_steps(peers, plan_for(hardware))
    plan = replace(plan, linears=linears if options.lora_folder else (), software_digest=software_digest())
    if not lasting:
        return plan, None
    weights.close()
    store.seal(weights_fd)
    with advising_on_memory("making the KV cache", "lower --gpu-memory-utilization or --kv-cache-memory-bytes"):
        kv_fd = store.create("kv", plan.of_rank(setup.rank.number).cache_bytes)
    return plan, Arena(checkpoint.manifest.share(), weights_fd, kv_fd)


def _whole(checkpoint: Checkpoint, peers: Peers) -> ModelInfo:
    return add_up(gather(peers, checkpoint.info, ModelInfo, peers.rank.layout.all_ranks), peers.rank)


def _survey_all(setup: Setup, device: Device, peers: Peers) -> Hardware:
    return least_of(gather(peers, survey(setup, device), Hardware))


def survey(setup: Setup, device: Device) -> Hardware:
    lasting = device.store.lasting and os.environ.get(PRIVATE_VARIABLE) != "1"
    hardware = Hardware(usable_cores(), available_bytes(), device.name, lasting)
    if gauge := device.store.gauge():
        context_bytes = min(gauge.total_bytes - gauge.free_bytes, _CONTEXT_BYTES)
        budget = GpuBudget(gauge.total_bytes, gauge.free_bytes + context_bytes, context_bytes, gpus_of(setup))
        hardware = hardware._replace(gpu=budget)
    return hardware


def _check_adapters(setup: Setup, checkpoint: Checkpoint, report: Callable[[Loading], None]) -> tuple[LinearLayer, ...]:
    store, linears = Store(Path(setup.run_folder)), describe(checkpoint.weights)
    for name, label in store.table(table_of(setup.options.name)).items():
        report(Loading(0.0))  # Hundreds take a while, and silence would be taken for a hang.
        try:
            check_adapter(store.contents / label.digest, linears, Path(setup.folder))
        except ModelError as error:
            raise StartError(f"can't load the adapter {name!r} from {label.origin}: {error}") from error
    return linears


def _try_out(
    checkpoint: Checkpoint, weights: Memory, plan: Plan, board: Board, peers: Peers
) -> tuple[bool | None, int]:
    """Does all that an executor will. Returns whether the bits held, and how much of a GPU's memory that took.

    The trial has no audio, so it gives no verdict on a model that transcribes.
    """
    context_tokens = min(plan.context_tokens, _CPU_TRIAL_TOKENS) if plan.device == "cpu" else plan.context_tokens
    device, pages = checkpoint.device, same_bits.pages_needed(plan.model, context_tokens)
    cache = device.store.allocate(checkpoint.info.cache_bytes(pages, same_bits.SLOTS))
    before = device.store.gauge()
    runner = _Agreeing(
        checkpoint.manifest,
        device,
        weights,
        cache,
        kv_pages=pages,
        state_slots=same_bits.SLOTS,
        max_model_len=context_tokens,
        max_step_tokens=plan.most_step_tokens,
        seats=plan.seats,
        adapter_slots=plan.adapter_slots,
        threads=plan.threads,
        progress=board.progress_counter,
        supply=Supply(step_patches=plan.step_patches),
        peers=peers,
    )
    runner.warm_up()
    passed = None if plan.model.source_tokens else same_bits.gives_same_bits(runner, plan.step_sequences)
    after = device.store.gauge()
    return passed, max(0, before.free_bytes - after.free_bytes) if before and after else 0
