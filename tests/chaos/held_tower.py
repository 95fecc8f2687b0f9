"""An executor that can be held in the middle of an image, for `greenroom swap`.

While $TOWER_GATE exists, it stops between the tower and the connector, and writes its pid in that file.
"""

import os
import time
from pathlib import Path

from greenroom.actors.executor import Executor
from greenroom.models.towers.siglip import SiglipTower


class Held(Executor):
    @classmethod
    def build(cls, setup, plan, board):
        gate, squares = Path(os.environ["TOWER_GATE"]), SiglipTower._squares

        def wait_at_the_gate(tower, rows):
            try:
                with gate.open("r+") as file:
                    file.write(f"{os.getpid()}\n")
            except FileNotFoundError:
                pass
            while gate.exists():
                time.sleep(0.005)
            return squares(tower, rows)

        SiglipTower._squares = wait_at_the_gate
        return super().build(setup, plan, board)
