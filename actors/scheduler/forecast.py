"""How far a sequence will grow. Admission counts on this, so that preemption stays rare."""

import msgspec

from greenroom.actors.scheduler.track import Track

_WINDOW = 64


class Forecast(msgspec.Struct):
    lengths: list[int] = []
    usual_tokens: int = 0  # Nine in ten recent answers were no longer.
    least_tokens: int = 256  # A run of short answers mustn't let a crowd of long ones in.

    def observe(self, output_tokens: int) -> None:
        self.lengths = [*self.lengths[1 - _WINDOW :], output_tokens]
        self.usual_tokens = sorted(self.lengths)[len(self.lengths) * 9 // 10]

    def final_tokens(self, track: Track) -> int:
        job = track.sequence.job
        can_stop_early = job.stopping.eos_ids or job.stopping.stop_ids or job.stopping.strings
        if track.preempted or not can_stop_early:
            return track.limit
        # An answer that has outrun the forecast is taken to be half done.
        output_tokens = max(self.least_tokens, self.usual_tokens, 2 * track.produced)
        return min(track.limit, len(job.prompt_ids) + output_tokens)
