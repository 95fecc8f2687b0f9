"""An executor whose model takes no time, so that a benchmark measures the actors alone."""

from greenroom.actors.executor import Executor
from greenroom.models.runner import Pick


class InstantModel:
    adapters = None

    def launch(self, chunks):
        picks = [chunk.sampling and Pick(1000 + chunk.start % 4000, None) for chunk in chunks]
        return lambda: picks


class InstantExecutor(Executor):
    @classmethod
    def build(cls, setup, plan, board):
        return cls(plan, board, InstantModel(), make_guide=None, fetch=lambda rack, digest: None)
