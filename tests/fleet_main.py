"""`greenroom serve` as a node, or as a front of nodes at fixed addresses, with no Ray. tests/fleets.py runs it."""

import json
import os

from msgspec.structs import replace

from greenroom.actors.runtime import cluster
from greenroom.actors.runtime.supervisor.main import supervise_front, supervise_node
from greenroom.gateway.cli import app, serve
from greenroom.messages.placements import Placement, Placements


class FixedPlacer:
    def __init__(self, models, addresses):
        self._placements = [
            Placement(models[0].name, n, state="serving", address=one) for n, one in enumerate(addresses)
        ]

    async def enlist(self):
        pass

    async def follow(self, show):
        show(Placements(tuple(self._placements)))

    async def close(self):
        pass


def supervise(models, announcer):
    cluster.join(os.environ[cluster.KEY_VARIABLE])
    if addresses := json.loads(os.environ["FLEET_NODES"]):
        supervise_front(models, announcer, FixedPlacer(models, addresses))
    else:
        role = os.environ.get("FLEET_ROLE")
        supervise_node(replace(models[0], kv_transport=role and "tcp").in_role(role), 0, announcer)


if __name__ == "__main__":
    serve.supervise = supervise
    app.main()
