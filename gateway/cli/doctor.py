"""`greenroom doctor`."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from msgspec.structs import replace

from greenroom.actors.runtime import cache_sizes
from greenroom.actors.runtime.fates import fate_of
from greenroom.actors.runtime.findings import Findings
from greenroom.actors.runtime.planning import size
from greenroom.actors.runtime.supervisor.rehearsal import Sized, rehearse
from greenroom.gateway.cli.checkup import Line, check_machine, error
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.flags import flags, with_flags
from greenroom.gateway.cli.serve import Config, read_models
from greenroom.messages.cast import Actor
from greenroom.messages.config import Options
from greenroom.messages.control import Setup
from greenroom.messages.layout import Rank
from greenroom.messages.plan import Plan
from greenroom.models.errors import ModelError
from greenroom.models.hollow import Hollow, find_hollow
from greenroom.models.hub import find_model

_EXAMINER = "greenroom.actors.executor.examiner"

Models = Annotated[list[str] | None, typer.Argument(metavar="MODEL", help=f"{flags()[0].help} Default: none.")]


@with_flags
def doctor(context: typer.Context, names: Models = None, config: Config = None, **values: Any) -> None:
    """Check this machine, and whether `serve` with the same arguments would fit. No weights are downloaded."""
    models = [_on_this_machine(options) for options in read_models(context, names, config, values)]
    if names or config:
        findings, missing_bytes = zip(*map(_size_up, models), strict=True)
        verdicts = [*_check_models(models, findings), *_check_download(sum(missing_bytes))]
    else:
        findings = (examine(models[0]),)
        verdicts = [error(findings[0].problem)] if findings[0].problem else []
    lines = [*check_machine(models, findings[0]), *verdicts]
    for topic, text in lines:
        print(f"{topic:<12} {text}")
    if any(line.topic == "error" for line in lines):
        raise typer.Exit(1)


def examine(options: Options, folder: Path | None = None) -> Findings:
    return _in_a_process(Setup(Actor.EXECUTOR, _EXAMINER, options, str(folder or ""), rank=Rank(options.layout)))


def _in_a_process(setup: Setup) -> Findings:
    """So that a broken torch or driver is a finding too."""
    ended = subprocess.run(
        [sys.executable, "-P", "-m", _EXAMINER], input=msgspec.json.encode(setup), capture_output=True
    )
    if ended.returncode:
        last_words = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise CommandError(f"the process that loads torch ended with {fate_of(ended.returncode)}: {last_words}")
    return msgspec.json.decode(ended.stdout.splitlines()[-1], type=Findings)


def _on_this_machine(options: Options) -> Options:
    """With Ray, the machine is taken for a node that is to hold one replica."""
    if not options.ray_address:
        return options
    return replace(options, data_parallel_size=options.layout.replicas, prefill_replicas=0, kv_transport=None)


def _size_up(options: Options) -> tuple[Findings, int]:
    """Also returns how much is yet to be downloaded."""
    with tempfile.TemporaryDirectory(prefix="greenroom-doctor-") as scratch:

        def find(name: str, revision: str | None, place: str) -> Hollow:
            if options.load_format == "dummy":
                return Hollow(find_model(name, revision, weights=False, code=options.trust_remote_code))
            return find_hollow(name, revision, Path(scratch, place), code=options.trust_remote_code)

        try:
            found = [find(options.model, options.revision, "model")]
            if (drafting := options.speculative_config) and drafting.model:
                found.append(find(drafting.model, drafting.revision, "draft"))
                options = replace(options, speculative_config=replace(drafting, model=str(found[1].folder)))
        except ModelError as refusal:
            return replace(examine(options), problem=str(refusal)), 0
        findings = examine(options, found[0].folder)
        findings.problem = findings.problem and findings.problem.replace(str(found[0].folder), options.model)
        return findings, sum(one.missing_bytes for one in found)


def _check_models(models: Sequence[Options], findings: Sequence[Findings]) -> Iterator[Line]:
    pairs = list(zip(models, findings, strict=True))
    sized = [Sized(options, found.model, found.hardware) for options, found in pairs if found.model and found.hardware]
    outcomes = rehearse(sized) if sized else {}
    for options, found in pairs:
        about = f": {found.model.architecture}, {found.model.task}" if found.model else ""
        yield Line("model", options.name + about)
        if info := found.model:
            yield Line("weights", f"{size(info.weight_bytes)} of {info.quantization or info.dtype}, for each replica")
        outcome = found.problem or outcomes[options.name]
        yield from _describe(outcome) if isinstance(outcome, Plan) else [error(outcome)]


def _describe(plan: Plan) -> Iterator[Line]:
    room = cache_sizes.describe(plan.model, plan.context_tokens, *plan.pool_sizes)
    yield Line("KV cache", f"up to {size(plan.model.cache_bytes(*plan.pool_sizes))}, {room}")
    yield Line(
        "fits", f"yes, with a context of {plan.max_model_len:,} tokens and {plan.step_sequences} sequences at once"
    )


def _check_download(missing_bytes: int) -> Iterator[Line]:
    if missing_bytes:
        from huggingface_hub.constants import HF_HUB_CACHE

        free_bytes = shutil.disk_usage(HF_HUB_CACHE).free
        yield Line("download", f"{size(missing_bytes)} to {HF_HUB_CACHE}, which has {size(free_bytes)} free")
        if missing_bytes > free_bytes:
            yield error("not enough disk space for the weights: free some, or set HF_HUB_CACHE to another folder")
