"""What a client asks for, in the one form that every protocol translates to."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from msgspec.structs import replace

from greenroom.messages.adapters import Adapter
from greenroom.messages.base import Value
from greenroom.messages.media import Medium, Senses
from greenroom.messages.pooling import Passage
from greenroom.messages.speech import Speech
from greenroom.messages.structure import Constraint, Toolset


class Text(Value, frozen=True, tag=True):
    text: str
    add_special_tokens: bool = True


class TokenIds(Value, frozen=True, tag=True):
    ids: tuple[int, ...]


class Call(Value, frozen=True):
    """A tool call in a conversation's history."""

    id: str
    name: str
    arguments: str  # JSON, unless the model wrote it badly.


class Breakpoint(Value, frozen=True):
    """Keep the prompt in the cache up to the end of so many of a turn's texts. One more stands for its calls too."""

    texts: int
    ttl_s: int
    past_media: bool = False  # And the media that follow those texts.


class Turn(Value, frozen=True):
    role: str  # system, user, assistant or tool.
    texts: tuple[str, ...] = ()
    name: str | None = None
    thought: str | None = None
    calls: tuple[Call, ...] = ()
    call_id: str | None = None  # The call that a tool's turn answers.
    breakpoints: tuple[Breakpoint, ...] = ()
    media: tuple[Medium, ...] = ()


class Chat(Value, frozen=True, tag=True):
    turns: tuple[Turn, ...]
    toolset: Toolset = Toolset()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False  # A template writes its own.
    template_arguments: dict[str, Any] | None = None


class Canary(Value, frozen=True, tag=True):
    """The gateway's test of a cast. The tokenizer makes it the least prompt that the model can run."""


Prompt = Text | TokenIds | Chat | Passage | Speech | Canary


class Settings(Value, frozen=True):
    """None stands for the model's default."""

    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[str, ...] = ()
    constraint: Constraint | None = None
    top_logprobs: int | None = None
    prompt_logprobs: int | None = None
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # Keep only so many, from the end. -1 keeps what fits.
    fit_max_tokens: bool = False  # Lower `max_tokens` to what the context leaves, instead of refusing.
    spell_prompt: bool = False  # Send the prompt's text back with its ids.
    cache_salt: str = ""
    retention_s: int = 0  # Keep the whole prompt in the cache for so long.
    priority: int = 0  # Lower goes first.
    adapter: Adapter | None = None


def media_of(prompt: Prompt) -> list[Medium]:
    if isinstance(prompt, Chat):
        return [medium for turn in prompt.turns for medium in turn.media]
    return [prompt.audio] if isinstance(prompt, Speech) else []


def media_refusal(media: Sequence[Medium], senses: Senses | None) -> str | None:
    kinds = senses.kinds if senses else ()
    if unread := [medium.kind for medium in media if medium.kind not in kinds]:
        return f"This model takes no {unread[0]} input, only {' and '.join(('text', *kinds))}."
    return None


def with_media(prompt: Prompt, media: Sequence[Medium]) -> Prompt:
    """The same prompt, with these in place of `media_of` it."""
    if isinstance(prompt, Chat) and media:
        rest = iter(media)
        return replace(prompt, turns=tuple(replace(x, media=tuple(islice(rest, len(x.media)))) for x in prompt.turns))
    return replace(prompt, audio=media[0]) if isinstance(prompt, Speech) else prompt
