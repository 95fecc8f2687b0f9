"""The gateway as the supervisor starts it: the ledger, with HTTP in front."""

from greenroom.actors.runtime.core import Front, Submit
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.http.server import HttpFront
from greenroom.gateway.ledger import Ledger
from greenroom.gateway.openai.routes import OpenAiRoutes
from greenroom.messages.control import Setup


class Gateway(Ledger):
    def front(self, setup: Setup, submit: Submit) -> Front:
        exchange = Exchange(submit)
        return HttpFront(setup.listener_fd, exchange, OpenAiRoutes(self.plan, exchange).routes())
