"""The tokenizer: a pure function from a Request to a Job, so it has nothing to recover."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Self

import msgspec
import structlog

from greenroom.actors.runtime.album import Album
from greenroom.actors.runtime.backstage import Backstage
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core, Front, Submit
from greenroom.actors.runtime.imports import let_torch_in
from greenroom.actors.runtime.journal import JournalError
from greenroom.actors.runtime.logs import describe
from greenroom.actors.runtime.store import Missing
from greenroom.actors.tokenizer.apart import Thwarted
from greenroom.actors.tokenizer.decoding import AlbumDecoder, Decoder, open_decoder, preload_decoders
from greenroom.actors.tokenizer.foyer import MAX_DECODED_BYTES, Foyer, Party
from greenroom.actors.tokenizer.jobs import Encoder, Unrunnable
from greenroom.actors.tokenizer.lengths import line_of
from greenroom.actors.tokenizer.makers import Maker, find_maker
from greenroom.actors.tokenizer.vetting import vet
from greenroom.messages import backstage
from greenroom.messages.cast import Actor, Suspect
from greenroom.messages.control import Setup
from greenroom.messages.media import Medium
from greenroom.messages.plan import Plan
from greenroom.messages.prompts import Chat, media_of, media_refusal
from greenroom.messages.requests import Cancel, Encoded, Failed, Request
from greenroom.messages.steps import Grammar
from greenroom.messages.wire import CoreMessage
from greenroom.models.generation import GenerationDefaults, load_generation_defaults
from greenroom.models.grammar import GrammarError
from greenroom.models.processors.processor import MediaError, Prepared
from greenroom.models.tokenizer import ChatError, load_text_encoder
from greenroom.models.vocabulary import Vocabulary, load_vocabulary

log = structlog.get_logger()


class Vetting(msgspec.Struct):
    """Answers that wait to hear whether their grammar compiles. It is tried once, however many they are."""

    grammar: Grammar
    waiting: list[tuple[Encoded, int]] = []  # Each with its gateway.


class LinedUp(msgspec.Struct):
    """A long request, which is tokenized backstage."""

    request: Request
    is_wanted: bool = True  # If not, it stays until its news, since a thread that has begun it can't be stopped.


class TokenizerState(msgspec.Struct):
    lines: dict[str, dict[int, LinedUp]] = {}  # Each by ticket, in order.
    vettings: dict[int, Vetting] = {}
    foyer: Foyer = msgspec.field(default_factory=Foyer)
    tickets: int = 0
    encoded: int = 0
    refused: int = 0


class Tokenizer(Core[TokenizerState]):
    actor = Actor.TOKENIZER

    def __init__(
        self,
        plan: Plan,
        board: Board,
        jobs: Maker,
        check_grammar: Callable[[Grammar], None],
        decoder: Decoder | None = None,
    ) -> None:
        """A model with senses needs a `decoder`."""
        super().__init__(plan, board, TokenizerState())
        self.backstage = Backstage()
        self._jobs = jobs
        self._check_grammar = check_grammar
        self._decoder = decoder

    @classmethod
    def preload(cls, setup: Setup) -> None:
        if setup.options.trust_remote_code:
            let_torch_in()
        _load(setup)
        preload_decoders(Path(setup.folder))

    @classmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        return cls(plan, board, find_maker(plan, *_load(setup)), partial(vet, plan), open_decoder(setup, plan))

    @classmethod
    def build_for_replay(cls, setup: Setup, plan: Plan) -> Self:
        decoder = AlbumDecoder(Album(setup.options, plan.fingerprint))
        return cls(plan, Board(), find_maker(plan, *_load(setup)), partial(vet, plan), decoder)

    def front(self, setup: Setup, submit: Submit) -> Front:
        return self.backstage.attach(submit)

    def receive(self, message: CoreMessage) -> None:
        match message:
            case Request() if media := media_of(message.prompt):
                self._admit(message, media)
            case Request():
                self._encode(message)
            case Cancel():
                self.state.foyer.leave(message.id)
                self._call_off(message.id)
            case backstage.Prepared() if medium := self.state.foyer.decoding.pop(message.ticket, None):
                self._take_decoded(message, medium)
            case backstage.Prepared() if vetting := self.state.vettings.pop(message.ticket, None):
                self._conclude(message.ticket, vetting)
            case backstage.Prepared():
                self._take_encoded(message)

    def settle(self) -> None:
        while self._decoder and (due := self.state.foyer.next_to_decode()):
            request_id, medium = due
            self.state.tickets += 1
            self.state.foyer.decoding[self.state.tickets] = medium
            self.backstage.start(request_id, self.state.tickets, partial(self._decoder.decode, medium, request_id))
        heads = [next(iter(line.values())) for line in self.state.lines.values() if line]
        self.board.work_on([Suspect(head.request.id) for head in heads])

    def queue_depth(self) -> int:
        in_foyer = sum(len(party.requests) for party in self.state.foyer.parties)
        in_lines = sum(map(len, self.state.lines.values()))
        return in_foyer + in_lines + sum(len(vetting.waiting) for vetting in self.state.vettings.values())

    def _admit(self, request: Request, media: Sequence[Medium]) -> None:
        if reason := media_refusal(media, self.plan.model.senses if self._decoder else None):
            self._refuse(request, MediaError(reason))
        else:
            self.state.foyer.join(request)

    def _take_decoded(self, news: backstage.Prepared, medium: Medium) -> None:
        assert self._decoder
        if not (parties := self.state.foyer.waiting_for(medium)):
            self.backstage.drop(news.ticket)
            return
        try:
            size_bytes = self.backstage.finish(news.ticket, partial(self._decoder.decode, medium, news.id))
        except JournalError:
            raise
        except Exception as error:
            for party in parties:
                self._turn_away(party, _located(error, party.digests, medium))
            return
        for party in parties:
            del party.missing[medium.digest]
            party.decoded_bytes += size_bytes
            if party.decoded_bytes > MAX_DECODED_BYTES:
                self._turn_away(party, MediaError(f"The request's media decode to over {MAX_DECODED_BYTES} bytes."))
            elif not party.missing:
                self._let_in(party, self._decoder)

    def _turn_away(self, party: Party, error: Exception) -> None:
        self.state.foyer.parties.remove(party)
        for request in party.requests:
            self._refuse(request, error)

    def _let_in(self, party: Party, decoder: Decoder) -> None:
        try:
            media = [decoder.fetch(medium) for medium in media_of(party.requests[0].prompt)]
        except Exception as error:
            self._turn_away(party, error)
            return
        self.state.foyer.parties.remove(party)
        for request in party.requests:
            self.board.work_on(self.suspects(request))
            self._encode(request, media)

    def _encode(self, request: Request, media: Sequence[Prepared] = ()) -> None:
        work = partial(self._jobs.encode, request, media)
        if line := line_of(request):
            self._call_off(request.id)
            self.state.tickets += 1
            self.state.lines.setdefault(line, {})[self.state.tickets] = LinedUp(request)
            self.backstage.line_up(line, request.id, self.state.tickets, work)
        else:
            self._pass_on(request, work)

    def _call_off(self, request_id: str) -> None:
        for line in self.state.lines.values():
            for ticket, lined_up in line.items():
                if lined_up.request.id == request_id:
                    lined_up.is_wanted = False
                    self.backstage.call_off(ticket)

    def _take_encoded(self, news: backstage.Prepared) -> None:
        for line in self.state.lines.values():
            match line.pop(news.ticket, None):
                case LinedUp(request, is_wanted=True):
                    self._pass_on(request, partial(self.backstage.finish, news.ticket, partial(self._replay, request)))
                case LinedUp():
                    self.backstage.see_out(news.ticket)

    def _replay(self, request: Request) -> Encoded:
        media = [self._decoder.fetch(medium) for medium in media_of(request.prompt)] if self._decoder else []
        return self._jobs.encode(request, media)

    def _pass_on(self, request: Request, encode: Callable[[], Encoded]) -> None:
        try:
            encoded = encode()
        except JournalError:
            raise
        except Exception as error:
            self._refuse(request, error)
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

    def _refuse(self, request: Request, error: Exception) -> None:
        if isinstance(error, MediaError):
            error = Unrunnable(str(error), "messages" if isinstance(request.prompt, Chat) else "file")
        self._answer(_failure(request.id, error), request.gateway)

    def _answer(self, answer: Encoded | Failed, gateway: int) -> None:
        self.state.encoded += isinstance(answer, Encoded)
        self.state.refused += isinstance(answer, Failed)
        self.send(Actor.GATEWAY, answer, gateway)


def _located(error: Exception, digests: Sequence[str], medium: Medium) -> Exception:
    if isinstance(error, MediaError) and len(digests) > 1:
        return MediaError(f"File {digests.index(medium.digest) + 1} of {len(digests)}: {error}")
    return error


def _failure(request_id: str, error: Exception) -> Failed:
    match error:
        case Unrunnable():
            return Failed(request_id, "invalid", error.reason, error.param)
        case ChatError():
            return Failed(request_id, "invalid", str(error), "messages")
        case GrammarError():
            return Failed(request_id, "invalid", str(error))
        case Thwarted():
            return Failed(request_id, "unavailable", str(error))
        case Missing():  # The gateway has let go of it, so nobody is waiting.
            return Failed(request_id, "unavailable", "The request's media are no longer stored.")
    log.error("tokenizing failed", request_id=request_id, error=describe(error))
    return Failed(request_id, "internal", f"Tokenizing failed with {type(error).__name__}.")


def _load(setup: Setup) -> tuple[Encoder, Vocabulary, GenerationDefaults]:
    folder, options = Path(setup.folder), setup.options
    defaults = load_generation_defaults(folder)
    formats = options.chat_template, options.tool_call_parser, options.reasoning_parser
    encoder = load_text_encoder(folder, *formats, options.trust_remote_code)
    return encoder, load_vocabulary(folder), defaults
