"""`greenroom serve`."""

import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import typer

from greenroom.actors.runtime.logs import switch_to_json
from greenroom.actors.runtime.placing.charters import berths_of, host_and_port, most_replicas
from greenroom.actors.runtime.placing.placer import RayPlacer
from greenroom.actors.runtime.supervisor.main import supervise, supervise_front
from greenroom.gateway.cli.config_file import read_config
from greenroom.gateway.cli.errors import CommandError
from greenroom.gateway.cli.flags import flag_name, flags, for_one_model, from_words, read_options, with_flags
from greenroom.gateway.cli.logbook import Logbook
from greenroom.gateway.cli.terminal import Terminal
from greenroom.messages.config import DEFAULT_MODEL, MAX_REPLICAS, Options

MAX_MODELS = 256

Models = Annotated[
    list[str] | None, typer.Argument(metavar="MODEL", help=f"{flags()[0].help} Default: {DEFAULT_MODEL}.")
]
Config = Annotated[Path | None, typer.Option(help="A TOML file that lists the models, with settings for each.")]


@with_flags
def serve(context: typer.Context, names: Models = None, config: Config = None, **values: Any) -> None:
    """Serve one model or several behind the OpenAI API."""
    if values["log_format"] == "json":  # Already, since the other flags may be refused.
        switch_to_json(values["log_level"])
    models = read_models(context, names, config, values)
    announcer = Logbook if models[0].log_format == "json" else Terminal
    if address := models[0].ray_address:
        placer = RayPlacer(address, models)
        supervise_front(models, announcer(models), placer)
    else:
        supervise(models, announcer(models))


def read_models(
    context: typer.Context, names: list[str] | None, config: Path | None, values: dict[str, Any]
) -> list[Options]:
    given = {name: value for name, value in values.items() if _was_given(context, name)}
    if names and len(names) > 1:
        _refuse_loose_values(sys.argv, names)
    return choose_models(names or [], config, from_words(given))


def choose_models(names: list[str], config: Path | None, given: dict[str, Any]) -> list[Options]:
    if names and config:
        raise CommandError("give MODEL or --config, not both")
    read_options(given)  # So that a flag's fault isn't put down to the file.
    if config:
        models = read_config(config, given)
    else:
        models = [read_options({**given, "model": name}) for name in names or [DEFAULT_MODEL]]
    for field in for_one_model(given) if len(models) > 1 else ():
        raise CommandError(f"{flag_name(field)} can only mean one model: set it for that model in a --config file")
    name, count = Counter(options.name for options in models).most_common(1)[0]
    if count > 1:
        raise CommandError(f"{count} models are named {name}: give each a served_model_name in a --config file")
    if any(options.unloads and options.data_parallel_size > 1 for options in models):
        raise CommandError("a model with --data-parallel-size stays loaded: leave out --lazy-load and --idle-timeout")
    if len(models) > MAX_MODELS:
        raise CommandError(f"a server lists at most {MAX_MODELS} models")
    for options in models:
        try:
            _refuse_what_replicas_cannot_do(options)
            _refuse_too_many(options, models)
        except CommandError as error:
            raise CommandError(f"{options.name}: " * (len(models) > 1) + str(error)) from None
    _refuse_shared_endpoints(models)
    _refuse_shared_replica_ports(models)
    return models


def _refuse_what_replicas_cannot_do(options: Options) -> None:
    if (prefilling := options.prefill_replicas) >= options.data_parallel_size:
        raise CommandError(
            f"--prefill-replicas {prefilling} leaves no replica to decode: raise --data-parallel-size above it"
        )
    if options.kv_transport and not prefilling:
        raise CommandError("--kv-transport needs --prefill-replicas")
    if prefilling and options.enable_expert_parallel:
        raise CommandError(
            "--prefill-replicas can't go with --enable-expert-parallel: replicas that share experts take each step "
            "together, so streams would still wait for prompts"
        )
    if not options.ray_address:
        for field in ("cluster_key_file", "replica_port", "orphan_timeout"):
            if getattr(options, field) != getattr(Options(), field):
                raise CommandError(f"{flag_name(field)} needs --ray-address")
    elif options.ray_address != "auto" and not host_and_port(options.ray_address):
        raise CommandError("--ray-address takes auto, or the HOST:PORT that `ray start --head` printed")
    elif options.kv_transport == "shm":
        raise CommandError("--kv-transport shm can't reach another machine: use tcp, or leave it out")
    elif options.allow_chaos:
        raise CommandError("--allow-chaos can't kill replicas on Ray: try it on a server with no --ray-address")
    elif options.unloads:
        raise CommandError("a model on Ray stays loaded: leave out --lazy-load and --idle-timeout")


def _refuse_too_many(options: Options, models: list[Options]) -> None:
    count = options.data_parallel_size
    if count > MAX_REPLICAS and (not options.ray_address or options.layout.replicas > 1):
        raise CommandError(f"--data-parallel-size {count}: one machine runs at most {MAX_REPLICAS} replicas of a model")
    if options.ray_address and count > (most := most_replicas(models)):
        advice = "give a shorter --served-model-name" if len(models) == 1 else "list fewer models"
        raise CommandError(f"--data-parallel-size {count}: this server can keep track of {most} replicas: {advice}")


def _refuse_shared_endpoints(models: list[Options]) -> None:
    claims = Counter(
        claim for one in models if one.kv_events_config for claim in one.kv_events_config.claims(one.data_parallel_size)
    )
    for claim in (claim for claim, count in claims.items() if count > 1):
        raise CommandError(
            f"--kv-events-config: {claim} is used twice. Each model needs its own endpoints, set in a --config file, "
            "and each replica adds its number to their ports"
        )


def _refuse_shared_replica_ports(models: list[Options]) -> None:
    """Any two replicas may come to share a node."""
    fixed = sorted((one.replica_port, one.name, berths_of(one)) for one in models if one.replica_port)
    for (port, name, count), (next_port, other, _) in pairwise(fixed):
        if next_port <= port + count:
            raise CommandError(
                f"--replica-port: {name} needs the ports from {port} to {port + count}, one of them for a roll, and "
                f"{other} has {next_port}. Give each model its own in a --config file"
            )


def _refuse_loose_values(words: list[str], names: list[str]) -> None:
    """vLLM takes `--api-key A B`. Here B would pass for a model, and so be printed, and be sent to the hub."""
    lists = {flag.name for flag in flags() if flag.default == ()}
    parts = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
    for flag, following in zip(parts, parts[2:], strict=False):
        if flag in lists and following in names:
            raise CommandError(f"{flag} takes one value: repeat it for each, and put the models before it")


def _was_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"
