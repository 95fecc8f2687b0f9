"""Where a replica's supervisor begins, as the child of its host."""

import os
from contextlib import suppress

from greenroom.actors.runtime import cluster
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.logs import exit_with
from greenroom.actors.runtime.placing.charters import key_for, operators_key
from greenroom.actors.runtime.placing.spawning import link_to_parent
from greenroom.actors.runtime.supervisor.main import supervise_node
from greenroom.messages.control import Bill, Loaded, Loading, Ready, Refused
from greenroom.messages.placements import Appoint
from greenroom.messages.wire import MESSAGE_VERSION
from greenroom.models.errors import ModelError


class ToHost:
    def __init__(self, link: Link) -> None:
        self._link = link

    def loading(self, model: str, news: Loading | Loaded) -> None:
        """Nobody watches a node's terminal."""

    def ready(self, url: str, bill: Bill) -> None:
        self._link.send(Ready(url))


def serve_as_appointed(link: Link) -> None:
    appoint, _ = link.wait()
    try:
        if not isinstance(appoint, Appoint) or appoint.charter.message_version != MESSAGE_VERSION:
            raise StartError(f"the code on this node has message version {MESSAGE_VERSION}, and the gateway's another")
        charter = appoint.charter
        with suppress(OSError):  # A node needs no such folder unless a path is relative.
            os.chdir(charter.working_folder)
        cluster.join(charter.generated_key or key_for(charter, operators_key(appoint.options)), appoint.node)
        supervise_node(appoint.options, appoint.replica, ToHost(link))
    except (StartError, ModelError) as error:
        link.send(Refused(str(error)))
        exit_with(error)


if __name__ == "__main__":
    serve_as_appointed(link_to_parent())
