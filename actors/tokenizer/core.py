"""The tokenizer: a pure function from a Request to a Job, so it has nothing to recover."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, Self, TypeVar

import msgspec
import structlog

from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.core import Core
from greenroom.actors.runtime.logs import describe
from greenroom.messages.cast import Actor
from greenroom.messages.config import Plan
from greenroom.messages.control import Setup
from greenroom.messages.requests import Chat, Encoded, Failed, Job, Request, Settings, Stopping, Text, TokenIds
from greenroom.messages.sampling import Sampling
from greenroom.messages.wire import CoreMessage
from greenroom.models.generation import GenerationDefaults, load_generation_defaults
from greenroom.models.tokenizer import ChatError, load_text_encoder

log = structlog.get_logger()

Number = TypeVar("Number", int, float)

# Tokenizing takes about a second a megabyte, and must stay well short of looking like a hang.
MAX_PROMPT_CHARACTERS = 2_000_000


class Encoder(Protocol):
    eos_id: int | None
    longest_token_characters: int

    def encode(self, text: str, *, add_special_tokens: bool) -> Sequence[int]: ...

    def render(self, chat: Chat, now_s: int) -> str: ...


class Unrunnable(Exception):
    def __init__(self, reason: str, param: str) -> None:
        self.reason, self.param = reason, param


class TokenizerState(msgspec.Struct):
    encoded: int = 0
    refused: int = 0


class Tokenizer(Core[TokenizerState]):
    actor = Actor.TOKENIZER

    def __init__(self, plan: Plan, board: Board, encoder: Encoder, defaults: GenerationDefaults) -> None:
        super().__init__(plan, board, TokenizerState())
        self._encoder = encoder
        self._defaults = defaults
        self._eos_ids = tuple(sorted({token for token in (*defaults.eos_ids, encoder.eos_id) if token is not None}))

    @classmethod
    def preload(cls, setup: Setup) -> None:
        load_generation_defaults(Path(setup.folder))
        load_text_encoder(Path(setup.folder))

    @classmethod
    def build(cls, setup: Setup, plan: Plan, board: Board) -> Self:
        folder = Path(setup.folder)
        return cls(plan, board, load_text_encoder(folder), load_generation_defaults(folder))

    def receive(self, message: CoreMessage) -> None:
        if isinstance(message, Request):
            answer = self._answer(message)
            self.state.encoded += isinstance(answer, Encoded)
            self.state.refused += isinstance(answer, Failed)
            self.send(Actor.GATEWAY, answer, message.gateway)

    def _answer(self, request: Request) -> Encoded | Failed:
        try:
            prompt_ids = self._prompt_ids(request)
            stopping = self._stopping(request.settings, len(prompt_ids))
            return Encoded(request.id, Job(prompt_ids, self._sampling(request), stopping, request.settings.cache_salt))
        except Unrunnable as refusal:
            return Failed(request.id, "invalid", refusal.reason, refusal.param)
        except ChatError as refusal:
            return Failed(request.id, "invalid", str(refusal), "messages")
        except Exception as error:
            log.error("tokenizing failed", request_id=request.id, error=describe(error))
            return Failed(request.id, "internal", f"Tokenizing failed with {type(error).__name__}.")

    def _prompt_ids(self, request: Request) -> tuple[int, ...]:
        param = "messages" if isinstance(request.prompt, Chat) else "prompt"
        match request.prompt:
            case TokenIds(ids):
                pass
            case Text(text, add_special_tokens):
                ids = self._encode(text, param, add_special_tokens=add_special_tokens)
            case Chat() as chat:  # A template writes its own special tokens.
                ids = self._encode(self._encoder.render(chat, request.created_s), param, add_special_tokens=False)
        if not ids:
            raise Unrunnable("The prompt is empty.", param)
        if len(ids) >= self.plan.context_tokens:
            raise Unrunnable(f"{self._context_limit}, and the prompt is too long: it has {len(ids)} tokens.", param)
        self._check_ids(ids, param)
        return ids

    def _encode(self, text: str, param: str, *, add_special_tokens: bool) -> tuple[int, ...]:
        limit = min(MAX_PROMPT_CHARACTERS, self.plan.context_tokens * self._encoder.longest_token_characters)
        if len(text) > limit:
            reason = f"the prompt is too long: it has {len(text)} characters, and the most is {limit}"
            raise Unrunnable(f"{self._context_limit}, and {reason}.", param)
        return tuple(self._encoder.encode(text, add_special_tokens=add_special_tokens)) if text else ()

    def _check_ids(self, ids: Sequence[int], param: str) -> None:
        vocab_size = self.plan.model.vocab_size
        for token in ids:
            if not 0 <= token < vocab_size:
                raise Unrunnable(f"Token id {token} is outside the vocabulary, 0 to {vocab_size - 1}.", param)

    def _stopping(self, settings: Settings, prompt_tokens: int) -> Stopping:
        room_tokens = self.plan.context_tokens - prompt_tokens
        if settings.max_tokens and settings.max_tokens > room_tokens:
            reason = f"a prompt of {prompt_tokens} leaves {room_tokens} for the answer, not {settings.max_tokens}"
            raise Unrunnable(f"{self._context_limit}, so {reason}.", "max_tokens")
        self._check_ids(settings.stop_token_ids, "stop_token_ids")
        return Stopping(
            max_tokens=settings.max_tokens or room_tokens,
            eos_ids=() if settings.ignore_eos else self._eos_ids,
            stop_ids=settings.stop_token_ids,
            strings=settings.stop,
            include_stop=settings.include_stop_str_in_output,
            skip_special=settings.skip_special_tokens,
        )

    def _sampling(self, request: Request) -> Sampling:
        asked, defaults = request.settings, self._defaults
        return Sampling(
            seed=request.seed,
            choice=request.choice,
            temperature=_first(asked.temperature, defaults.temperature, otherwise=1.0),
            top_k=min(max(0, _first(asked.top_k, defaults.top_k, otherwise=0)), self.plan.model.vocab_size),
            top_p=_first(asked.top_p, defaults.top_p, otherwise=1.0),
            min_p=_first(asked.min_p, defaults.min_p, otherwise=0.0),
            top_logprobs=asked.top_logprobs,
        )

    @property
    def _context_limit(self) -> str:
        # Clients look for these words to tell that they should shorten their history.
        return f"This model's maximum context length is {self.plan.context_tokens} tokens"


def _first(*values: Number | None, otherwise: Number) -> Number:
    return next((value for value in values if value is not None), otherwise)
