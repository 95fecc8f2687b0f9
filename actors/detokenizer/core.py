"""The detokenizer. It makes one Delta of each token, so a stream's state is a function of the tokens delivered."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import msgspec
import structlog

from greenroom.actors.detokenizer.text import TextStream
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core
from greenroom.actors.runtime.logs import describe
from greenroom.messages.base import Message
from greenroom.messages.cast import Actor, Roster, Suspect
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup
from greenroom.messages.requests import Begin, Cancel, Delta, Failed, Scored, Stopping, Token
from greenroom.messages.wire import CoreMessage
from greenroom.models.vocabulary import Vocabulary, load_vocabulary

log = structlog.get_logger()


class Stream(msgspec.Struct):
    attempt: int
    gateway: int
    stopping: Stopping
    text: TextStream
    text_offset: int = 0


class DetokenizerState(msgspec.Struct):
    streams: dict[str, Stream] = {}


class Detokenizer(Core[DetokenizerState]):
    actor = Actor.DETOKENIZER

    def __init__(self, plan: Plan, board: Board, vocabulary: Vocabulary) -> None:
        super().__init__(plan, board, DetokenizerState())
        self._vocabulary = vocabulary

    @classmethod
    def preload(cls, setup: Setup) -> None:
        load_vocabulary(Path(setup.folder))

    @classmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        return cls(plan, board, load_vocabulary(Path(setup.folder)))

    def receive(self, message: CoreMessage) -> None:
        match message:
            case Token() | Begin():
                try:
                    self._decode(message) if isinstance(message, Token) else self._begin(message)
                except Exception as error:
                    log.error("detokenizing failed", request_id=message.id, error=describe(error))
                    self._fail(Failed(message.id, "internal", f"Detokenizing failed with {type(error).__name__}."))
            case Failed():
                self._fail(message)
            case Cancel():
                self.state.streams.pop(message.id, None)

    def recast(self, before: Roster) -> None:
        if self.roster.replaced(before, Actor.SCHEDULER):
            self.state.streams.clear()

    def suspects(self, message: Message) -> Sequence[Suspect]:
        if isinstance(message, Token):
            return [Suspect(message.id, message.index, message.index)]
        return super().suspects(message)

    def queue_depth(self) -> int:
        return len(self.state.streams)

    def _begin(self, begin: Begin) -> None:
        text = TextStream(begin.stopping.strings, begin.stopping.include_stop)
        self.state.streams[begin.id] = stream = Stream(begin.attempt, begin.gateway, begin.stopping, text)
        delivered, _ = text.push(b"".join(self._shown(token, stream.stopping) for token in begin.output_ids))
        stream.text_offset = len(delivered)

    def _decode(self, token: Token) -> None:
        stream = self.state.streams.get(token.id)
        if stream is None:  # A stop string has ended it, or it began under an earlier detokenizer.
            return
        stopping = stream.stopping
        reason = stopping.reason(token.token, token.index + 1)
        data = b"" if reason == "stop" and not stopping.include_stop else self._shown(token.token, stopping)
        held = len(stream.text.held)
        text, stop_string = stream.text.push(data, final=reason is not None)
        logprobs = token.logprobs
        delta = Delta(
            token.id,
            stream.attempt,
            token.index,
            token.token,
            stream.text_offset,
            text,
            held,
            chosen=self._scored(token.token, logprobs.chosen) if logprobs else None,
            top=tuple(self._scored(*entry) for entry in logprobs.top) if logprobs else (),
            finish_reason="stop" if stop_string else reason,
            stop_reason=stop_string or (token.token if token.token in stopping.stop_ids else None),
            cached_tokens=token.cached_tokens,
        )
        stream.text_offset += len(text)
        self.send(Actor.GATEWAY, delta, stream.gateway)
        if delta.finish_reason:
            del self.state.streams[token.id]

    def _fail(self, failed: Failed) -> None:
        if stream := self.state.streams.pop(failed.id, None):
            self.send(Actor.GATEWAY, msgspec.structs.replace(failed, attempt=stream.attempt), stream.gateway)

    def _shown(self, token: int, stopping: Stopping) -> bytes:
        hidden = stopping.skip_special and token in self._vocabulary.special_ids
        return b"" if hidden else self._vocabulary.piece(token)

    def _scored(self, token: int, logprob: float) -> Scored:
        return Scored(token, self._vocabulary.piece(token), logprob)
