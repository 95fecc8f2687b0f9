"""Finding one cast's journals in the folder that was given to `--record`."""

from pathlib import Path

from greenroom.actors.runtime.journal import replica_folder
from greenroom.actors.runtime.names import file_name
from greenroom.gateway.cli.errors import CommandError

_REPLICAS = "replica-[0-9]*/*.journal"


def journal_of(folder: Path, model: str | None, replica: int | None) -> Path:
    """A model that was started alone keeps its first replica's journals in its own folder."""
    folder = _model_folder(folder, model)
    numbers = sorted({path.parent.name.removeprefix("replica-") for path in folder.glob(_REPLICAS)})
    if replica is not None and str(replica) in numbers:
        return replica_folder(folder, replica)
    if not replica and (not numbers or any(folder.glob("*.journal"))):
        return folder
    problem = "the journals of replicas" if replica is None else f"no journal of replica {replica}"
    raise CommandError(f"{folder} has {problem}" + f": give --replica with one of {', '.join(numbers)}" * bool(numbers))


def _model_folder(folder: Path, model: str | None) -> Path:
    """A server with several models records each in a folder of its own."""
    paths = {*folder.glob("*/*.journal"), *folder.glob(f"*/{_REPLICAS}")} - {*folder.glob(_REPLICAS)}
    within = sorted({path.relative_to(folder).parts[0] for path in paths})
    if model is None and (not within or any(folder.glob("*.journal"))):
        return folder
    if model is not None and file_name(model) in within:
        return folder / file_name(model)
    problem = "the journals of several models: give --model" if model is None else f"no journal of the model {model}"
    raise CommandError(
        f"{folder} has {problem}" + f", or choose a folder within it: {', '.join(within)}" * bool(within)
    )
