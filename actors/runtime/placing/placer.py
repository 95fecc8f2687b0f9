"""A front's half of Ray. It keeps an agent running, and never imports Ray itself."""

import importlib.util
from collections.abc import Callable, Sequence
from pathlib import Path

import anyio
import structlog
from msgspec.structs import replace

from greenroom.actors.runtime import cluster
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.link import Link
from greenroom.actors.runtime.placing.charters import most_replicas, operators_key
from greenroom.actors.runtime.placing.spawning import spawn
from greenroom.actors.runtime.supervisor.control import Refusal
from greenroom.actors.runtime.supervisor.preparing import with_its_template
from greenroom.messages.base import Message
from greenroom.messages.config import Options
from greenroom.messages.control import Done, Refused, Roll, Scale
from greenroom.messages.placements import Depart, Enlist, Enlisted, Placements

log = structlog.get_logger()

NEEDS_RAY = "--ray-address needs Ray: in Greenroom's clone, pip install '.[ray]'"
_ENLISTING_S = 180.0
_DEPARTING_S = 20.0
_RETRY_S = 5.0
_LOST = "this gateway has lost touch with Ray's head"


class RayPlacer:
    def __init__(self, address: str, models: Sequence[Options]) -> None:
        if not importlib.util.find_spec("ray"):
            raise StartError(NEEDS_RAY)
        self._models = {options.name: options for options in models}
        # A template's file need only be here, and a gateway with another template is refused.
        self._enlist = Enlist(address, tuple(map(with_its_template, models)), str(Path.cwd()), operators_key(models[0]))
        self._agent: Link | None = None
        self._enlisted = False
        self._hear_answer: Callable[[Message | None], None] | None = None  # While a command is under way.

    async def enlist(self) -> None:
        address = self._enlist.ray_address
        self._agent, answer = spawn("agent", quiet=True)[1], None
        self._agent.send(self._enlist)
        with anyio.move_on_after(_ENLISTING_S):
            answer = await self._agent.receive()
        if isinstance(answer, Refused):
            raise StartError(answer.reason)
        if not isinstance(answer, Enlisted):
            raise StartError(f"can't join the Ray cluster at {address}: check it with `ray status`")
        cluster.join(answer.key)
        # A later agent must be let in whatever `scale` has done, and may be the one to start the replicas again.
        sized = zip(self._enlist.models, answer.sizes, strict=True)
        models = tuple(replace(options, data_parallel_size=size) for options, size in sized)
        generated = self._enlist.generated or not self._enlist.key
        self._enlist = replace(self._enlist, models=models, key=answer.key, generated=generated)
        self._enlisted = True

    async def follow(self, show: Callable[[Placements], None]) -> None:
        """While there is no agent, the gateway goes on with the replicas that it knows."""
        while True:
            reason = "its agent ended"
            while self._agent and (news := await self._agent.receive()):
                if isinstance(news, Placements):
                    show(news)
                elif self._hear_answer:
                    self._hear_answer(news)
                elif isinstance(news, Refused):
                    reason = news.reason
            self._enlisted = False
            if self._hear_answer:
                self._hear_answer(None)
            log.warning("lost touch with Ray", reason=reason)
            await self._enlist_again()
            log.info("in touch with Ray again")

    async def obey(self, command: Scale | Roll) -> Done:
        most = most_replicas([*self._models.values()])
        if isinstance(command, Scale) and self._models[str(command.model)].layout.replicas > 1:
            raise Refusal("with --enable-expert-parallel these replicas share their experts, so none can join or leave")
        if isinstance(command, Scale) and not 1 <= command.replicas <= most:
            raise Refusal(f"a model of this server has from 1 to {most} replicas")
        if self._hear_answer:
            raise Refusal("another scale or roll is under way")
        if not (self._agent and self._enlisted):
            raise Refusal(_LOST)
        answer, answered = None, anyio.Event()

        def hear(news: Message | None) -> None:
            nonlocal answer
            answer, self._hear_answer = news, None
            answered.set()

        self._hear_answer = hear
        self._agent.send(command)
        await answered.wait()
        if isinstance(answer, Done):
            return answer
        raise Refusal(answer.reason if isinstance(answer, Refused) else f"{_LOST}: `greenroom ps` shows how far it got")

    async def close(self) -> None:
        """If this is cut short, the replicas' hosts see to the rest after --orphan-timeout."""
        if self._agent:
            self._agent.send(Depart())
            with anyio.move_on_after(_DEPARTING_S):
                while await self._agent.receive():
                    pass
            self._agent.close()

    async def _enlist_again(self) -> None:
        while True:
            if self._agent:
                self._agent.close()  # It then ends, and leaves the replicas as they are.
            try:
                return await self.enlist()
            except StartError as error:
                log.warning("could not join Ray", reason=str(error))
                await anyio.sleep(_RETRY_S)
