"""An executor whose model takes no time, so that a benchmark measures the actors alone."""

from greenroom.actors.executor import Executor
from greenroom.models.runner import Pick


class InstantModel:
    def run(self, chunks):
        return [chunk.sampling and Pick(1000 + chunk.start % 4000, None) for chunk in chunks]


class InstantExecutor(Executor):
    @classmethod
    def build(cls, setup, plan, board):
        return cls(plan, board, InstantModel(), make_guide=None)
