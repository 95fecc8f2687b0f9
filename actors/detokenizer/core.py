"""The detokenizer. It makes one Delta of each token, so a stream's state is a function of the tokens delivered."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import msgspec
import structlog
from msgspec.structs import replace

from greenroom.actors.detokenizer.transcript import Transcript
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core
from greenroom.actors.runtime.logs import describe
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor, Roster, Suspect
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup
from greenroom.messages.requests import Begin, Cancel, Delta, Failed, Scored, Scoring, Token
from greenroom.messages.sampling import Logprobs
from greenroom.messages.steps import Scores
from greenroom.messages.wire import CoreMessage
from greenroom.models.vocabulary import Vocabulary, load_vocabulary

log = structlog.get_logger()


class Stream(msgspec.Struct):
    begin: Begin
    output_ids: list[int]
    prompt_scorings: list[Scoring] = []


class DetokenizerState(msgspec.Struct):
    streams: dict[str, Stream] = {}


class Detokenizer(Core[DetokenizerState]):
    actor = Actor.DETOKENIZER

    def __init__(self, plan: Plan, board: Board, vocabulary: Vocabulary) -> None:
        super().__init__(plan, board, DetokenizerState())
        self._vocabulary = vocabulary
        self._transcripts: dict[str, Transcript] = {}

    @classmethod
    def preload(cls, setup: Setup) -> None:
        load_vocabulary(Path(setup.folder))

    @classmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        return cls(plan, board, load_vocabulary(Path(setup.folder)))

    def receive(self, message: CoreMessage) -> None:
        match message:
            case Token() | Begin() | Scores():
                try:
                    self._handle(message)
                except Exception as error:
                    log.error("detokenizing failed", request_id=message.id, error=describe(error))
                    self._fail(Failed(message.id, "internal", f"Detokenizing failed with {type(error).__name__}."))
            case Failed():
                self._fail(message)
            case Cancel():
                self._forget(message.id)

    def recast(self, before: Roster) -> None:
        if self.roster.replaced(before, Actor.SCHEDULER):
            self.state.streams.clear()
            self._transcripts.clear()

    def suspects(self, message: Message) -> Sequence[Suspect]:
        if isinstance(message, Token):
            return [Suspect(message.id, message.index, message.index)]
        return super().suspects(message)

    def queue_depth(self) -> int:
        return len(self.state.streams)

    def restored(self) -> None:
        self._transcripts.clear()
        for stream in self.state.streams.values():
            self._catch_up(stream)

    def _handle(self, message: Begin | Token | Scores) -> None:
        if isinstance(message, Begin):
            self.state.streams[message.id] = begun = Stream(replace(message, output_ids=()), list(message.output_ids))
            self._catch_up(begun)
        elif stream := self.state.streams.get(message.id):  # Unless it has ended, or began under another detokenizer.
            if isinstance(message, Token):
                self._decode(stream, message)
            else:  # A preempted prompt is scored again from its start.
                stream.prompt_scorings[message.start :] = map(self._scoring, message.tokens, message.logprobs)

    def _catch_up(self, stream: Stream) -> None:
        begin = stream.begin
        self._transcripts[begin.id] = transcript = Transcript(self._vocabulary, begin.stopping, begin.reading)
        for token in stream.output_ids:
            transcript.add(token)

    def _decode(self, stream: Stream, token: Token) -> None:
        stream.output_ids.append(token.token)
        added = self._transcripts[token.id].add(token.token)
        delta = Delta(
            token.id,
            stream.begin.attempt,
            token.index,
            token.token,
            **added._asdict(),
            scoring=self._scoring(token.token, token.logprobs) if token.logprobs else None,
            prompt_scorings=tuple(stream.prompt_scorings),
            cached_tokens=token.cached_tokens,
        )
        stream.prompt_scorings.clear()
        self.send(Actor.GATEWAY, delta, stream.begin.gateway)
        if delta.finish_reason:
            self._forget(token.id)

    def _fail(self, failed: Failed) -> None:
        if stream := self._forget(failed.id):
            self.send(Actor.GATEWAY, replace(failed, attempt=stream.begin.attempt), stream.begin.gateway)

    def _forget(self, stream_id: str) -> Stream | None:
        self._transcripts.pop(stream_id, None)
        return self.state.streams.pop(stream_id, None)

    def _scoring(self, token: int, logprobs: Logprobs) -> Scoring:
        piece = self._vocabulary.piece
        top = tuple(Scored(other, piece(other), logprob) for other, logprob in logprobs.top)
        return Scoring(Scored(token, piece(token), logprobs.chosen), logprobs.rank, top)
