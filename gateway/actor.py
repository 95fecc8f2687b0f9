"""The gateway as the supervisor starts it: the ledger, with HTTP in front."""

from functools import partial
from importlib import import_module
from pathlib import Path

from greenroom.actors.runtime.core import Front, Submit
from greenroom.actors.runtime.store import Store as ContentStore
from greenroom.gateway.admission import Admission
from greenroom.gateway.anthropic.errors import error_event
from greenroom.gateway.anthropic.routes import AnthropicRoutes
from greenroom.gateway.catalog import Catalog
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.http.access import load_access
from greenroom.gateway.http.desk import Desk
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.http.server import HttpFront
from greenroom.gateway.ledger import Ledger
from greenroom.gateway.media.intake import Intake
from greenroom.gateway.metrics import Metrics
from greenroom.gateway.openai.adapters import AdapterRoutes
from greenroom.gateway.openai.routes import OpenAiRoutes
from greenroom.gateway.openai.tokens import TokenRoutes
from greenroom.gateway.pooling.routes import PoolingRoutes
from greenroom.gateway.responses.responder import Responder
from greenroom.gateway.responses.routes import ResponsesRoutes
from greenroom.gateway.responses.store import Store
from greenroom.gateway.speech.routes import SpeechRoutes
from greenroom.messages.control import Setup


class Gateway(Ledger):
    @classmethod
    def preload(cls, setup: Setup) -> None:
        load_access(setup.options)
        if setup.options.lora_folder:
            import_module("greenroom.models.adapters.peft")

    def front(self, setup: Setup, submit: Submit) -> Front:
        access = load_access(setup.options)
        exchange = Exchange(submit, Admission(setup.options, access.tenants), Metrics(self.plan))
        catalog = Catalog(self.plan, setup.options, ContentStore(Path(setup.run_folder)))
        intake = Intake(self.plan, setup.options, ContentStore(Path(setup.run_folder)))
        desk = Desk(self.plan, catalog, intake, exchange, setup.options.request_timeout)
        reception = Reception(desk)
        front = HttpFront(setup.listener_fd, exchange, access)
        front.add(OpenAiRoutes(reception, desk).routes())
        front.add(PoolingRoutes(reception).routes())
        front.add(SpeechRoutes(reception).routes())
        front.add(TokenRoutes(reception).routes())
        front.add(AdapterRoutes(catalog).routes())
        front.add(AnthropicRoutes(reception).routes(), error_event)
        store = Store(Path(setup.run_folder) / "responses.sqlite")
        responder = partial(Responder, reception, store, access)
        front.add(ResponsesRoutes(responder, front.closing).routes())
        return front
