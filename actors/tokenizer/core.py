"""The tokenizer: a pure function from a Request to a Job, so it has nothing to recover."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Self

import msgspec
import structlog

from greenroom.actors.runtime.backstage import Backstage
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core, Front, Submit
from greenroom.actors.runtime.imports import let_torch_in
from greenroom.actors.runtime.logs import describe
from greenroom.actors.tokenizer.jobs import Encoder, Unrunnable
from greenroom.actors.tokenizer.makers import Maker, find_maker
from greenroom.actors.tokenizer.vetting import vet
from greenroom.messages.backstage import Prepared
from greenroom.messages.cast import Actor
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup
from greenroom.messages.requests import Encoded, Failed, Request
from greenroom.messages.steps import Grammar
from greenroom.messages.wire import CoreMessage
from greenroom.models.generation import GenerationDefaults, load_generation_defaults
from greenroom.models.grammar import GrammarError
from greenroom.models.tokenizer import ChatError, load_text_encoder
from greenroom.models.vocabulary import Vocabulary, load_vocabulary

log = structlog.get_logger()


class Vetting(msgspec.Struct):
    """Answers that wait to hear whether their grammar compiles. It is tried once, however many they are."""

    grammar: Grammar
    waiting: list[tuple[Encoded, int]] = []  # Each with its gateway.


class TokenizerState(msgspec.Struct):
    vettings: dict[int, Vetting] = {}
    tickets: int = 0
    encoded: int = 0
    refused: int = 0


class Tokenizer(Core[TokenizerState]):
    actor = Actor.TOKENIZER

    def __init__(self, plan: Plan, board: Board, jobs: Maker, check_grammar: Callable[[Grammar], None]) -> None:
        super().__init__(plan, board, TokenizerState())
        self.backstage = Backstage()
        self._jobs = jobs
        self._check_grammar = check_grammar

    @classmethod
    def preload(cls, setup: Setup) -> None:
        if setup.options.trust_remote_code:
            let_torch_in()
        _load(setup)

    @classmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        return cls(plan, board, find_maker(plan, *_load(setup)), partial(vet, plan))

    def front(self, setup: Setup, submit: Submit) -> Front:
        return self.backstage.attach(submit)

    def receive(self, message: CoreMessage) -> None:
        match message:
            case Request():
                self._encode(message)
            case Prepared():
                self._conclude(message.ticket, self.state.vettings.pop(message.ticket))

    def queue_depth(self) -> int:
        return sum(len(vetting.waiting) for vetting in self.state.vettings.values())

    def _encode(self, request: Request) -> None:
        try:
            encoded = self._jobs.encode(request)
        except Exception as error:
            self._answer(_failure(request.id, error), request.gateway)
            return
        if grammar := encoded.job and encoded.job.rules.grammar:
            self._vetting(request.id, grammar).waiting.append((encoded, request.gateway))
        else:
            self._answer(encoded, request.gateway)

    def _vetting(self, request_id: str, grammar: Grammar) -> Vetting:
        for vetting in self.state.vettings.values():
            if vetting.grammar == grammar:
                return vetting
        self.state.tickets += 1
        self.state.vettings[self.state.tickets] = vetting = Vetting(grammar)
        self.backstage.start(request_id, self.state.tickets, partial(self._check_grammar, grammar))
        return vetting

    def _conclude(self, ticket: int, vetting: Vetting) -> None:
        try:
            self.backstage.finish(ticket, partial(self._check_grammar, vetting.grammar))
        except Exception as error:
            for encoded, gateway in vetting.waiting:
                self._answer(_failure(encoded.id, error), gateway)
        else:
            for encoded, gateway in vetting.waiting:
                self._answer(encoded, gateway)

    def _answer(self, answer: Encoded | Failed, gateway: int) -> None:
        self.state.encoded += isinstance(answer, Encoded)
        self.state.refused += isinstance(answer, Failed)
        self.send(Actor.GATEWAY, answer, gateway)


def _failure(request_id: str, error: Exception) -> Failed:
    match error:
        case Unrunnable():
            return Failed(request_id, "invalid", error.reason, error.param)
        case ChatError():
            return Failed(request_id, "invalid", str(error), "messages")
        case GrammarError():
            return Failed(request_id, "invalid", str(error))
    log.error("tokenizing failed", request_id=request_id, error=describe(error))
    return Failed(request_id, "internal", f"Tokenizing failed with {type(error).__name__}.")


def _load(setup: Setup) -> tuple[Encoder, Vocabulary, GenerationDefaults]:
    folder, options = Path(setup.folder), setup.options
    defaults = load_generation_defaults(folder)
    formats = options.chat_template, options.tool_call_parser, options.reasoning_parser
    encoder = load_text_encoder(folder, *formats, options.trust_remote_code)
    return encoder, load_vocabulary(folder), defaults
