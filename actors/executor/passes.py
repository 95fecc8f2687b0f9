"""Forward passes, from the chunks of a step to what the scheduler is told of them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import structlog

from greenroom.actors.executor.adapters import Rack
from greenroom.actors.runtime.journal import JournalError
from greenroom.actors.runtime.logs import describe
from greenroom.kernels.device import DeviceError, Picks
from greenroom.kernels.step import ALL_RULED_OUT, NOT_FINITE, Chunk, Pick
from greenroom.messages.steps import Sample, Sampled, Scores

log = structlog.get_logger()

Results = list[Sample | Scores]


class Model(Protocol):
    @property
    def adapters(self) -> Rack: ...

    def launch(self, chunks: Sequence[Chunk]) -> Callable[[], Picks]: ...


class Pass(NamedTuple):
    wait: Callable[[], Results]
    failed: bool = False  # Some chunk didn't run, so no later one of its sequence may.


def launch(model: Model, chunks: dict[str, Chunk], undoing: Callable[[str], Iterable[Chunk]]) -> Pass:
    """An exception fails its own request only. A `DeviceError` must end the process, as nothing can run after it.

    `undoing` gives the chunks that put a sequence back as it was before its own.
    """
    try:
        wait = model.launch(list(chunks.values())) if chunks else list
    except (DeviceError, JournalError):
        raise
    except Exception as error:
        if len(chunks) > 1 or any(chunk.drafts for chunk in chunks.values()):
            retries = {id_: [*undoing(id_), _without_drafts(chunk)] for id_, chunk in chunks.items()}
            results = [result for id_, own in retries.items() for result in _try_alone(model, id_, own)]
        else:
            (id_,) = chunks
            log.error("the forward pass failed", request_id=id_, error=describe(error))
            results = [Sample(id_, error=f"The forward pass failed with {type(error).__name__}.")]
        return Pass(lambda: results, failed=True)

    def wait_for_results() -> Results:
        picked = zip(chunks.items(), wait(), strict=True)
        return [result for (id_, chunk), pick in picked if pick for result in _results(id_, chunk, pick)]

    return Pass(wait_for_results)


def _without_drafts(chunk: Chunk) -> Chunk:
    return chunk._replace(tokens=chunk.tokens[: len(chunk.tokens) - len(chunk.drafts)], drafts=())


def _try_alone(model: Model, lane_id: str, chunks: list[Chunk]) -> Results:
    """Only the last chunk has results, unless one before it fails."""
    for chunk in chunks:
        if results := launch(model, {lane_id: chunk}, lambda _: ()).wait():
            return results
    return []


def _results(lane_id: str, chunk: Chunk, pick: Pick) -> Iterator[Sample | Scores]:
    if pick.token == NOT_FINITE:
        yield Sample(lane_id, error="The model's output is not finite.")
    elif pick.token == ALL_RULED_OUT:
        yield Sample(lane_id, error="The request's constraints, taken together, allow no next token.", dead_end=True)
    else:
        if pick.scores:
            yield Scores(lane_id, chunk.start, tuple(chunk.targets), pick.scores)
        if chunk.sampling:
            yield Sample(lane_id, pick.token, pick.logprobs, vector=pick.vector)
        for further in pick.further:
            if further.token >= 0:  # One that failed will fail again, as the first of the next step.
                yield Sample(lane_id, further.token, further.logprobs)


def report(step_number: int, results: Results) -> Sampled:
    samples: dict[str, Sample] = {}
    further, scores = [], []
    for result in results:
        if isinstance(result, Scores):
            scores.append(result)
        elif result.id in samples and not result.error:  # An error takes the place of a pause.
            further.append(result)
        else:
            samples[result.id] = result
    return Sampled(step_number, tuple(samples.values()), tuple(scores), tuple(further))
