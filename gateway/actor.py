"""The gateway as the supervisor starts it: the ledger, with HTTP in front."""

from greenroom.actors.runtime.core import Front, Submit
from greenroom.gateway.admission import Admission
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.http.access import load_access
from greenroom.gateway.http.desk import Desk
from greenroom.gateway.http.server import HttpFront
from greenroom.gateway.ledger import Ledger
from greenroom.gateway.metrics import Metrics
from greenroom.gateway.openai.routes import OpenAiRoutes
from greenroom.gateway.openai.tokens import TokenRoutes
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
        return front
