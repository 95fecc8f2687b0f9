"""From a Request to a Job: the prompt's ids, every default filled in, and a refusal of what the model can't run."""

import threading
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Protocol, TypeVar

import msgspec
from msgspec.structs import replace

from greenroom.actors.tokenizer.lengths import describe_limit, is_far_over
from greenroom.actors.tokenizer.marks import flagged_offsets, longest_mark, marks_within
from greenroom.actors.tokenizer.placing import Placing, keep_last
from greenroom.messages.media import Span
from greenroom.messages.pages import Mark
from greenroom.messages.plan import Plan
from greenroom.messages.prompts import Canary, Chat, Settings, Text, TokenIds
from greenroom.messages.requests import Encoded, Job, Request, Spelling, Stopping
from greenroom.messages.sampling import Sampling, pack_biases
from greenroom.messages.steps import Grammar, Rules
from greenroom.messages.structure import Reading
from greenroom.models.dialects import Dialect
from greenroom.models.generation import GenerationDefaults
from greenroom.models.grammar import GrammarError, grammar_for
from greenroom.models.processors.processor import ChatProcessor, MediaError, Prepared
from greenroom.models.processors.registry import load_processor
from greenroom.models.tokenizer import ChatError, MediaRenderer
from greenroom.models.vocabulary import Vocabulary

Number = TypeVar("Number", int, float)

MAX_PROMPT_BYTES = 2_000_000
MAX_TURNS = 20_000


class Encoder(MediaRenderer, Protocol):
    eos_id: int | None
    longest_token_characters: int
    dialect: Dialect

    def encode(self, text: str, *, add_special_tokens: bool) -> Sequence[int]: ...

    def decode(self, ids: Sequence[int]) -> str: ...

    def render(self, chat: Chat, now_s: int) -> str: ...


class Unrunnable(Exception):
    def __init__(self, reason: str, param: str) -> None:
        self.reason, self.param = reason, param


class _Last(threading.local):
    """What a thread was last asked, and what came of it."""

    asked = b""
    made: Encoded | Exception


class JobMaker:
    def __init__(self, plan: Plan, encoder: Encoder, vocabulary: Vocabulary, defaults: GenerationDefaults) -> None:
        self._context_tokens = plan.context_tokens
        self._folder = Path(plan.folder)
        self._vocab_size = plan.model.vocab_size
        self._longest_mark = longest_mark(plan)
        self._encoder = encoder
        self._vocabulary = vocabulary
        self._defaults = defaults
        eos_ids = {token for token in (*defaults.eos_ids, encoder.eos_id) if token is not None}
        self._eos_ids = tuple(sorted(token for token in eos_ids if 0 <= token < self._vocab_size))
        self._context_limit = describe_limit(plan.context_tokens)
        self._last = _Last()

    def encode(self, request: Request, media: Sequence[Prepared] = ()) -> Encoded:
        """The choices of one prompt come in a row, and the first does the work for all."""
        asked = msgspec.msgpack.encode((request.prompt, request.settings, request.created_s))  # == ignores key order.
        if self._last.asked != asked:
            try:
                self._last.made = self._encode(request, self._placing(request, media))
            except (Unrunnable, ChatError, GrammarError, MediaError) as refusal:
                self._last.made = refusal
            self._last.asked = asked
        made = self._last.made
        if isinstance(made, Exception):
            raise made.with_traceback(None)
        job = made.job and replace(
            made.job, sampling=replace(made.job.sampling, seed=request.seed, choice=request.choice)
        )
        return Encoded(request.id, job, made.spelling)

    def _placing(self, request: Request, media: Sequence[Prepared]) -> Placing | None:
        if not (media and isinstance(request.prompt, Chat)):
            return None
        processor = load_processor(self._folder)
        assert isinstance(processor, ChatProcessor)
        return Placing(request.prompt, media, processor, self._encoder)

    def _encode(self, request: Request, placing: Placing | None) -> Encoded:
        settings = request.settings
        param = "messages" if isinstance(request.prompt, Chat) else "prompt"
        text, ids = self._tokenize(request, placing, param)
        if settings is None:
            return Encoded(request.id, None, self._spell(ids, None))
        kept, spans = self._fit(ids, placing.spans(ids) if placing else (), settings, param)
        reading, source = self._structure(request, text or "", settings)
        grammar = None if source is None else Grammar(source, self._eos_ids)
        job = Job(
            prompt_ids=kept,
            sampling=self._sampling(settings),
            stopping=self._stopping(settings, len(kept), must_end=grammar is not None),
            cache_salt=settings.cache_salt,
            priority=settings.priority,
            rules=self._rules(settings, grammar),
            prompt_logprobs=settings.prompt_logprobs,
            reading=reading,
            adapter=settings.adapter,
            marks=self._marks(request, placing, settings, text or "", ids, len(kept)),
            spans=spans,
        )
        spelling = self._spell(kept, text if kept == ids else None) if settings.spell_prompt else None
        return Encoded(request.id, job, spelling)

    def _tokenize(self, request: Request, placing: Placing | None, param: str) -> tuple[str | None, tuple[int, ...]]:
        prompt = Text("Hi") if isinstance(request.prompt, Canary) else request.prompt
        if not isinstance(prompt, Text | TokenIds | Chat):
            raise Unrunnable("This model only generates text.", "model")
        if isinstance(prompt, TokenIds):
            self._check_length(len(prompt.ids), "tokens", MAX_PROMPT_BYTES, param)
            self._check_ids(prompt.ids, param)
            if request.settings is None:
                self._check_length(
                    sum(map(len, map(self._vocabulary.piece, prompt.ids))), "bytes", MAX_PROMPT_BYTES, param
                )
            return None, prompt.ids
        if isinstance(prompt, Chat):
            self._check_length(len(prompt.turns), "messages", MAX_TURNS, param)
        parts = [prompt.text] if isinstance(prompt, Text) else self._render(prompt, request.created_s, placing)
        text = "".join(parts)
        self._check_length(len(text.encode()), "bytes", MAX_PROMPT_BYTES, param)
        if request.settings and request.settings.truncate_prompt_tokens is None:
            most = self._context_tokens * self._encoder.longest_token_characters
            self._check_length(len(text), "characters", most, param)
            if is_far_over(self._context_tokens, text, partial(self._encoder.encode, add_special_tokens=False)):
                raise Unrunnable(f"{self._context_limit}, and the prompt is too long: it has far more.", param)
        ids = [*self._encoder.encode(parts[0], add_special_tokens=prompt.add_special_tokens)] if text else []
        for part in parts[1:]:
            ids += self._encoder.encode(part, add_special_tokens=False)
        self._check_ids(ids, param)
        return text, tuple(ids)

    def _render(self, chat: Chat, now_s: int, placing: Placing | None) -> list[str]:
        return placing.render(chat, now_s) if placing else [self._encoder.render(chat, now_s)]

    def _fit(
        self, ids: tuple[int, ...], spans: tuple[Span, ...], settings: Settings, param: str
    ) -> tuple[tuple[int, ...], tuple[Span, ...]]:
        if keep := settings.truncate_prompt_tokens:
            room_tokens = max(1, self._context_tokens - (settings.max_tokens or 1))
            ids, spans = keep_last(ids, spans, keep if keep > 0 else room_tokens)
        if not ids:
            raise Unrunnable("The prompt is empty.", param)
        if len(ids) >= self._context_tokens:
            raise Unrunnable(f"{self._context_limit}, and the prompt is too long: it has {len(ids)} tokens.", param)
        return ids, spans

    def _marks(
        self,
        request: Request,
        placing: Placing | None,
        settings: Settings,
        text: str,
        ids: tuple[int, ...],
        kept_tokens: int,
    ) -> tuple[Mark, ...]:
        if settings.prompt_logprobs is not None:  # Such a prompt reads no cache.
            return ()
        chat, wishes = request.prompt, [(kept_tokens, settings.retention_s)] if settings.retention_s else []
        if isinstance(chat, Chat) and any(turn.breakpoints for turn in chat.turns):
            ends = list(accumulate(map(len, map(self._vocabulary.piece, ids))))
            offsets = flagged_offsets(
                chat, lambda it: "".join(self._render(it, request.created_s, placing)), len(text.encode())
            )
            wishes += [(bisect_right(ends, offset) - (len(ids) - kept_tokens), ttl_s) for offset, ttl_s in offsets]
        return marks_within(wishes, min(kept_tokens - 1, self._longest_mark))

    def _spell(self, ids: tuple[int, ...], text: str | None) -> Spelling:
        pieces = tuple(map(self._vocabulary.piece, ids))
        return Spelling(ids, self._encoder.decode(ids) if text is None else text, pieces)

    def _structure(self, request: Request, text: str, settings: Settings) -> tuple[Reading | None, str | None]:
        if isinstance(request.prompt, Chat):
            return self._encoder.dialect.plan(text, request.prompt.toolset, settings.constraint)
        if settings.constraint is None:
            return None, None
        return None, grammar_for(settings.constraint, self._encoder.dialect.special_tokens)

    def _stopping(self, settings: Settings, prompt_tokens: int, *, must_end: bool) -> Stopping:
        room_tokens = self._context_tokens - prompt_tokens
        usual_tokens = max(self._defaults.max_new_tokens or room_tokens, settings.min_tokens)
        max_tokens = settings.max_tokens or min(usual_tokens, room_tokens)
        if max_tokens > room_tokens and not settings.fit_max_tokens:
            reason = f"a prompt of {prompt_tokens} leaves {room_tokens} for the answer, not {max_tokens}"
            raise Unrunnable(f"{self._context_limit}, so {reason}.", "max_tokens")
        max_tokens = min(max_tokens, room_tokens)
        if settings.min_tokens > max_tokens:
            raise Unrunnable(f"`min_tokens` is over the {max_tokens} tokens that the answer may have.", "min_tokens")
        self._check_ids(settings.stop_token_ids, "stop_token_ids")
        return Stopping(
            max_tokens=max_tokens,
            eos_ids=() if settings.ignore_eos and not must_end else self._eos_ids,  # Nothing follows a grammar's end.
            stop_ids=settings.stop_token_ids,
            strings=settings.stop,
            include_stop=settings.include_stop_str_in_output,
            skip_special=settings.skip_special_tokens,
            min_tokens=settings.min_tokens,
        )

    def _sampling(self, asked: Settings) -> Sampling:
        defaults = self._defaults
        self._check_ids((token for token, _ in asked.logit_bias), "logit_bias")
        return Sampling(
            temperature=_first(asked.temperature, defaults.temperature, otherwise=1.0),
            top_k=min(max(0, _first(asked.top_k, defaults.top_k, otherwise=0)), self._vocab_size),
            top_p=_first(asked.top_p, defaults.top_p, otherwise=1.0),
            min_p=_first(asked.min_p, defaults.min_p, otherwise=0.0),
            top_logprobs=asked.top_logprobs,
            repetition_penalty=_first(asked.repetition_penalty, defaults.repetition_penalty, otherwise=1.0),
            frequency_penalty=asked.frequency_penalty,
            presence_penalty=asked.presence_penalty,
            logit_bias=pack_biases(dict(asked.logit_bias)),
        )

    def _rules(self, settings: Settings, grammar: Grammar | None) -> Rules:
        self._check_ids(settings.allowed_token_ids or (), "allowed_token_ids")
        # A word is other tokens at the start of a text than after a space.
        spellings = [space + word.lstrip() for word in settings.bad_words for space in ("", " ")]
        bad_words = {tuple(self._encoder.encode(text, add_special_tokens=False)) for text in spellings}
        self._check_ids((token for word in bad_words for token in word), "bad_words")
        if settings.allowed_token_ids is None:  # A client's own list outranks the checkpoint's.
            bad_words |= {(token,) for token in self._defaults.suppress_tokens if 0 <= token < self._vocab_size}
        return Rules(grammar, settings.allowed_token_ids, tuple(sorted(bad_words - {()})), settings.min_tokens)

    def _check_length(self, length: int, unit: str, most: int, param: str) -> None:
        if length > most:
            reason = f"the prompt is too long: it has {length} {unit}, and the most is {most}"
            raise Unrunnable(f"{self._context_limit}, and {reason}.", param)

    def _check_ids(self, ids: Iterable[int], param: str) -> None:
        for token in ids:
            if not 0 <= token < self._vocab_size:
                raise Unrunnable(f"Token id {token} is outside the vocabulary, 0 to {self._vocab_size - 1}.", param)


def _first(*values: Number | None, otherwise: Number) -> Number:
    return next((value for value in values if value is not None), otherwise)
