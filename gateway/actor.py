"""The gateway as the supervisor starts it: a ledger for each cast, with HTTP in front of them all."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

from greenroom.actors.runtime.core import Front, SharedFront, Submit
from greenroom.actors.runtime.store import Store as ContentStore
from greenroom.gateway.admission import Admission
from greenroom.gateway.anthropic.errors import error_event
from greenroom.gateway.anthropic.routes import AnthropicRoutes
from greenroom.gateway.catalog import Catalog
from greenroom.gateway.directory import Directory
from greenroom.gateway.http.access import load_access
from greenroom.gateway.http.booth import Booth
from greenroom.gateway.http.desk import Desk
from greenroom.gateway.http.openapi import DescriptionRoutes
from greenroom.gateway.http.reception import Reception
from greenroom.gateway.http.server import HttpServer
from greenroom.gateway.http.status import StatusRoutes
from greenroom.gateway.http.team import Teams
from greenroom.gateway.ledger import Ledger
from greenroom.gateway.media.intake import Intake
from greenroom.gateway.metrics import Meter
from greenroom.gateway.openai.adapters import AdapterRoutes
from greenroom.gateway.openai.models import ModelRoutes
from greenroom.gateway.openai.routes import OpenAiRoutes
from greenroom.gateway.openai.tokens import TokenRoutes
from greenroom.gateway.page.routes import PageRoutes
from greenroom.gateway.pooling.routes import PoolingRoutes
from greenroom.gateway.replicas.policies import POLICIES
from greenroom.gateway.replicas.replica import Replica
from greenroom.gateway.responses.responder import Responder
from greenroom.gateway.responses.routes import ResponsesRoutes
from greenroom.gateway.responses.store import Store
from greenroom.gateway.speech.routes import SpeechRoutes
from greenroom.gateway.tracing.switch import choose_parts
from greenroom.messages.cast import Drain
from greenroom.messages.config import Options
from greenroom.messages.control import Bill, Demand, Setup
from greenroom.messages.plan import Plan
from greenroom.messages.sessions import Nodes, Reach


class Gateway(Ledger):
    @classmethod
    def preload(cls, setup: Setup) -> None:
        load_access(setup.options)
        choose_parts(setup.options)
        if any(listing.takes_adapters for listing in setup.bill.listings):
            import_module("greenroom.models.adapters.peft")

    @classmethod
    def shared_front(cls, setup: Setup, tell: Callable[[Demand | Reach], None]) -> SharedFront:
        return HttpFront(setup, tell)


class HttpFront:
    def __init__(self, setup: Setup, tell: Callable[[Demand], None]) -> None:
        access = load_access(setup.options)
        self.contents = ContentStore(Path(setup.run_folder))
        self._admission = Admission(setup.options, access.tenants)
        self._meters = {listing.name: Meter() for listing in setup.bill.listings}
        directory = Directory(setup.bill, self.contents)
        self._reception = reception = Reception(directory, self._admission, setup.options, tell)
        self._server = server = HttpServer(setup.listener_fd, reception, access, self._admission, setup.options)
        self._parts = choose_parts(setup.options)()
        server.wrap(self._parts.middlewares)
        self._teams = Teams(reception)
        self._booths: list[Booth] = []
        server.add(StatusRoutes(reception, self._meters, self._booths).routes())
        server.add(DescriptionRoutes(server.routes).routes())
        server.add(PageRoutes(setup, directory, self._meters, self._booths).routes())
        server.add(ModelRoutes(directory).routes())
        server.add(OpenAiRoutes(reception).routes())
        server.add(PoolingRoutes(reception).routes())
        server.add(SpeechRoutes(reception).routes())
        server.add(TokenRoutes(reception).routes())
        server.add(AdapterRoutes(reception, self.contents).routes())
        server.add(AnthropicRoutes(reception).routes(), error_event)
        responder = partial(Responder, reception, Store(Path(setup.run_folder) / "responses.sqlite"), access)
        server.add(ResponsesRoutes(responder, server.closing).routes())

    async def run(self) -> None:
        await self._server.run()
        self._parts.close()

    def hear(self, news: Bill | Drain | Nodes) -> None:
        if isinstance(news, Bill):
            self._reception.update(news)
        elif isinstance(news, Drain):
            self._server.drain(news.grace_s)

    def welcome(self, setup: Setup, plan: Plan, submit: Submit) -> Front:
        return self.booth(Replica(setup.replica, plan, submit), setup.options, setup.label)

    def booth(self, replica: Replica, options: Options, label: str) -> Booth:
        make_desk = partial(self._desk, replica.plan, options, label)
        return self._parts.booth(replica, partial(self._teams.join, replica, make_desk), self._booths)

    def _desk(self, plan: Plan, options: Options, label: str) -> Desk:
        policy = POLICIES[options.routing_policy]()
        exchange = self._parts.exchange(plan, policy, self._admission, self._meters[plan.served_name], label)
        catalog, intake = Catalog(plan, options, self.contents), Intake(plan, options, self.contents)
        return Desk(plan, catalog, intake, exchange, options.request_timeout)
