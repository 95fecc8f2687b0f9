"""An executor that sleeps before each step, so that a tiny model is the bottleneck, as a real one would be."""

import os
import time

from greenroom.actors.executor import Executor
from greenroom.messages.steps import Step


class PacedExecutor(Executor):
    def receive(self, message):
        if isinstance(message, Step):
            time.sleep(float(os.environ["STEP_SECONDS"]))
        super().receive(message)
