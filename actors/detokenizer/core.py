"""The detokenizer. It makes one Delta of each token, so a stream's state is a function of the tokens delivered."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

import msgspec
import structlog
from msgspec.structs import replace

from greenroom.actors.detokenizer.transcript import Transcript
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core
from greenroom.actors.runtime.logs import describe
from greenroom.messages.cast import Actor, Roster, Suspect
from greenroom.messages.control import Setup
from greenroom.messages.plan import Plan
from greenroom.messages.requests import Begin, Cancel, Delta, Failed, Scored, Scoring
from greenroom.messages.sampling import Logprobs
from greenroom.messages.steps import Sample, Scores, Tokens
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
            case Tokens():
                cached_tokens = {hit.id: hit.tokens for hit in message.hits}
                for sample in message.samples:
                    self._guarded(self._decode, sample, cached_tokens.get(sample.id, 0))
            case Begin():
                self._guarded(self._begin, message)
            case Scores() if stream := self.state.streams.get(message.id):  # A preempted prompt is scored again.
                stream.prompt_scorings[message.start :] = map(self._scoring, message.tokens, message.logprobs)
            case Failed():
                self._fail(message)
            case Cancel():
                self._forget(message.id)

    def recast(self, before: Roster) -> None:
        if self.roster.replaced(before, Actor.SCHEDULER):
            self.state.streams.clear()
            self._transcripts.clear()

    def queue_depth(self) -> int:
        return len(self.state.streams)

    def restored(self) -> None:
        self._transcripts.clear()
        for stream in self.state.streams.values():
            self._catch_up(stream)

    def _guarded(self, handle: Callable[..., None], about: Begin | Sample, *details: int) -> None:
        try:
            handle(about, *details)
        except Exception as error:
            log.error("detokenizing failed", request_id=about.id, error=describe(error))
            self._fail(Failed(about.id, "internal", f"Detokenizing failed with {type(error).__name__}."))

    def _begin(self, begin: Begin) -> None:
        self.state.streams[begin.id] = stream = Stream(replace(begin, output_ids=()), list(begin.output_ids))
        self._catch_up(stream)

    def _catch_up(self, stream: Stream) -> None:
        begin = stream.begin
        self._transcripts[begin.id] = transcript = Transcript(self._vocabulary, begin.stopping, begin.reading)
        for token in stream.output_ids:
            transcript.add(token)

    def _decode(self, sample: Sample, cached_tokens: int) -> None:
        stream = self.state.streams.get(sample.id)
        if stream is None:  # A stop string has ended it, or it began under an earlier detokenizer.
            return
        index = len(stream.output_ids)
        self.board.work_on([Suspect(sample.id, index, index)])
        stream.output_ids.append(sample.token)
        delta = Delta(
            sample.id,
            stream.begin.attempt,
            index,
            sample.token,
            *self._transcripts[sample.id].add(sample.token),
            scoring=self._scoring(sample.token, sample.logprobs) if sample.logprobs else None,
            prompt_scorings=tuple(stream.prompt_scorings),
            cached_tokens=0 if index else cached_tokens,
            vector=sample.vector,
        )
        stream.prompt_scorings.clear()
        self.send(Actor.GATEWAY, delta, stream.begin.gateway)
        if delta.finish_reason:
            self._forget(sample.id)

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
