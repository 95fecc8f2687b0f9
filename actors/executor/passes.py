"""Forward passes, in which an exception fails only the request that caused it."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import structlog

from greenroom.actors.executor.adapters import Rack
from greenroom.actors.executor.report import Report
from greenroom.actors.runtime.journal import JournalError
from greenroom.actors.runtime.logs import describe
from greenroom.kernels.device import DeviceError, Picks
from greenroom.kernels.step import Chunk
from greenroom.messages.steps import Sampled

log = structlog.get_logger()


class Model(Protocol):
    @property
    def adapters(self) -> Rack: ...

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Picks]: ...


class Pass(NamedTuple):
    wait: Callable[[], Sampled]
    failed: bool = False  # Some chunk didn't run, so no later one of its sequence may.


def launch(model: Model, chunks: dict[str, Chunk], undoing: Callable[[str], Iterable[Chunk]], report: Report) -> Pass:
    """A `DeviceError` must end the process, as nothing can run after it.

    `undoing` gives the chunks that put a sequence back as it was before its own.
    """
    try:
        wait = model.launch(list(chunks.values())) if chunks else list
    except (DeviceError, JournalError):
        raise
    except Exception as error:
        if len(chunks) > 1 or any(chunk.drafts for chunk in chunks.values()):
            for id_, chunk in chunks.items():
                _try_alone(model, id_, [*undoing(id_), _without_drafts(chunk)], report)
        else:
            (id_,) = chunks
            log.error("the forward pass failed", request_id=id_, error=describe(error))
            report.fail(id_, f"The forward pass failed with {type(error).__name__}.")
        return Pass(report.close, failed=True)

    def wait_for_picks() -> Sampled:
        for (id_, chunk), pick in zip(chunks.items(), wait(), strict=True):
            if pick:
                report.add_pick(id_, chunk, pick)
        return report.close()

    return Pass(wait_for_picks)


def _without_drafts(chunk: Chunk) -> Chunk:
    return chunk._replace(tokens=chunk.tokens[: len(chunk.tokens) - len(chunk.drafts)], drafts=())


def _try_alone(model: Model, lane_id: str, chunks: list[Chunk], report: Report) -> None:
    for chunk in chunks:
        if (attempt := launch(model, {lane_id: chunk}, lambda _: (), report)).failed:
            return
        attempt.wait()
