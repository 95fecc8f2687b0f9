"""What the scheduler will be told of one step, gathered as it becomes known."""

from greenroom.kernels.step import ALL_RULED_OUT, NOT_FINITE, Chunk, Pick
from greenroom.messages.steps import Sample, Sampled, Scores


class Report:
    """A sequence has one sample at most, so an error takes the place of its pause."""

    def __init__(self, step_number: int) -> None:
        self.has_refusals = False
        self._step_number = step_number
        self._samples: dict[str, Sample] = {}
        self._scores: list[Scores] = []
        self._further: list[Sample] = []

    def pause(self, lane_id: str) -> None:
        self._samples[lane_id] = Sample(lane_id, paused=True)

    def refuse(self, lane_id: str, reason: str) -> None:
        """For a sequence whose own rules keep it out of the pass."""
        self.has_refusals = True
        self.fail(lane_id, reason, dead_end=True)

    def fail(self, lane_id: str, reason: str, *, dead_end: bool = False) -> None:
        self._samples[lane_id] = Sample(lane_id, error=reason, dead_end=dead_end)

    def add_pick(self, lane_id: str, chunk: Chunk, pick: Pick) -> None:
        if pick.token == NOT_FINITE:
            self.fail(lane_id, "The model's output is not finite.")
        elif pick.token == ALL_RULED_OUT:
            self.fail(lane_id, "The request's constraints, taken together, allow no next token.", dead_end=True)
        else:
            if pick.scores:
                self._scores.append(Scores(lane_id, chunk.start, tuple(chunk.targets), pick.scores))
            if chunk.sampling:
                self._samples[lane_id] = Sample(lane_id, pick.token, pick.logprobs, vector=pick.vector)
            for further in pick.further:
                if further.token >= 0:  # One that failed will fail again, as the first of the next step.
                    self._further.append(Sample(lane_id, further.token, further.logprobs))

    def close(self) -> Sampled:
        return Sampled(self._step_number, tuple(self._samples.values()), tuple(self._scores), tuple(self._further))
