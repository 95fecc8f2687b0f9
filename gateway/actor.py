"""The gateway as the supervisor starts it: the ledger, with HTTP in front."""

from functools import partial
from pathlib import Path

from greenroom.actors.runtime.core import Front, Submit
from greenroom.gateway.admission import Admission
from greenroom.gateway.anthropic.errors import error_event
from greenroom.gateway.anthropic.routes import AnthropicRoutes
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.http.access import load_access
from greenroom.gateway.http.desk import Desk
from greenroom.gateway.http.server import HttpFront
from greenroom.gateway.ledger import Ledger
from greenroom.gateway.metrics import Metrics
from greenroom.gateway.openai.routes import OpenAiRoutes
from greenroom.gateway.openai.tokens import TokenRoutes
from greenroom.gateway.responses.responder import Responder
from greenroom.gateway.responses.routes import ResponsesRoutes
from greenroom.gateway.responses.store import Store
from greenroom.messages.control import Setup


class Gateway(Ledger):
    @classmethod
    def preload(cls, setup: Setup) -> None:
        load_access(setup.options)

    def front(self, setup: Setup, submit: Submit) -> Front:
        access = load_access(setup.options)
        exchange = Exchange(submit, Admission(setup.options, access.tenants), Metrics(self.plan))
        desk = Desk(self.plan, exchange, setup.options.request_timeout)
        front = HttpFront(setup.listener_fd, exchange, access)
        front.add(OpenAiRoutes(desk).routes())
        front.add(TokenRoutes(desk).routes())
        front.add(AnthropicRoutes(desk).routes(), error_event)
        store = Store(Path(setup.run_folder) / "responses.sqlite")
        responder = partial(Responder, desk, store, access)
        front.add(ResponsesRoutes(desk, responder, front.closing).routes())
        return front
