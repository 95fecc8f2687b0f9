"""From a passage to a Job, with the ids that sentence-transformers would give it."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tokenizers import normalizers

from greenroom.actors.tokenizer.jobs import MAX_PROMPT_BYTES, JobMaker, Unrunnable
from greenroom.actors.tokenizer.lengths import describe_limit, is_far_over
from greenroom.messages.media import Span
from greenroom.messages.plan import Plan
from greenroom.messages.pooling import Brief, Passage, param_of
from greenroom.messages.prompts import Canary, Settings
from greenroom.messages.requests import Encoded, Job, Request, Stopping
from greenroom.messages.sampling import Sampling
from greenroom.models.generation import GenerationDefaults
from greenroom.models.processors.processor import Prepared
from greenroom.models.tokenizer import TextEncoder
from greenroom.models.vocabulary import Vocabulary


class _Tokens(NamedTuple):
    ids: list[int]
    texts: list[int | None]  # For each, 0 or 1, or None if the tokenizer added it.
    types: list[int]

    def cut(self, text: int, most_tokens: int, side: str) -> None:
        """The tokenizer's own truncation keeps all that overflows, and for a pair every combination of that."""
        if (excess := self.texts.count(text) - most_tokens) > 0:
            start = self.texts.index(text) + (most_tokens if side == "right" else 0)
            for column in (self.ids, self.texts, self.types):
                del column[start : start + excess]


class PoolingJobMaker:
    def __init__(self, plan: Plan, encoder: TextEncoder, vocabulary: Vocabulary, defaults: GenerationDefaults) -> None:
        assert plan.model.pooler
        self._plan = plan
        self._pooler = plan.model.pooler
        self._encoder = encoder
        self._special_ids = vocabulary.special_ids
        self._speller = JobMaker(plan, encoder, vocabulary, defaults)
        if self._pooler.lowers_case:
            stages = [normalizers.Lowercase(), encoder.backend.normalizer]
            encoder.backend.normalizer = normalizers.Sequence([stage for stage in stages if stage is not None])

    def encode(self, request: Request, media: Sequence[Prepared] = ()) -> Encoded:
        if request.settings is None:
            return self._speller.encode(request)
        passage = Passage((0,)) if isinstance(request.prompt, Canary) else request.prompt
        if not isinstance(passage, Passage):
            does = "classifies or scores text" if self._pooler.labels else "makes embeddings"
            raise Unrunnable(f"This model generates no text: it {does}.", "model")
        return Encoded(request.id, self._job(passage, request.settings))

    def _job(self, passage: Passage, settings: Settings) -> Job:
        pooler, prompt = self._pooler, self._prompt(passage)
        if passage.dimensions and pooler.labels:
            raise Unrunnable("`dimensions` is for a model that makes embeddings.", "dimensions")
        if (passage.dimensions or 0) > pooler.dimensions:
            raise Unrunnable(f"This model's vectors have {pooler.dimensions} dimensions, and no more.", "dimensions")
        tokens = self._tokenize(passage, prompt, may_cut=bool(settings.truncate_prompt_tokens))
        self._truncate(tokens, passage, settings.truncate_prompt_tokens)
        self._check(ids := tokens.ids, passage)
        while len(ids) > 1 and ids[-1] == pooler.pad_id:
            ids.pop()
        brief = Brief(
            skipped_tokens=0 if pooler.pools_prompt else min(self._count(prompt, passage), len(ids) - 1),
            paired_tokens=tokens.types.count(1) if self._encoder.gives_token_types else 0,
            dimensions=passage.dimensions or pooler.dimensions,
            activates=pooler.activates if passage.activates is None else passage.activates,
        )
        whole = self._plan.model.whole_tokens > 0
        return Job(
            tuple(ids),
            Sampling(),
            Stopping(max_tokens=1),
            cache_salt=settings.cache_salt,
            priority=settings.priority,
            adapter=settings.adapter,
            spans=(Span(0, len(ids), whole, shape=tuple(map(int, brief))),),
            reads_cache=not whole,
        )

    def _prompt(self, passage: Passage) -> str:
        """Token ids are run as they are."""
        is_text, name, prompts = isinstance(passage.text, str), passage.prompt_name, dict(self._pooler.prompts)
        if name is None:
            return self._pooler.default_prompt if is_text else ""
        if name not in prompts:
            reason = f"This model has no prompt named `{name}`. It has {', '.join(prompts) or 'none'}."
            raise Unrunnable(reason, "prompt_name")
        if not is_text:
            raise Unrunnable("`prompt_name` needs texts, not token ids.", "prompt_name")
        return prompts[name]

    def _tokenize(self, passage: Passage, prompt: str, *, may_cut: bool) -> _Tokens:
        if not isinstance(passage.text, str):
            return self._given(passage.text, passage)
        text, pair = prompt + passage.text, passage.pair
        if (size_bytes := len(text.encode()) + len((pair or "").encode())) > MAX_PROMPT_BYTES:
            raise _refusal(passage, f"is too long: it has {size_bytes} bytes, and the most is {MAX_PROMPT_BYTES}")
        if not (may_cut or passage.most_document_tokens):
            encode = partial(self._encoder.encode, add_special_tokens=False)
            if is_far_over(self._plan.context_tokens, text + (pair or ""), encode):
                raise self._too_long(passage, "far more")
        inputs = [text if pair is None else (text, pair)]
        [encoding] = self._encoder.backend.encode_batch_fast(inputs, add_special_tokens=passage.add_special_tokens)
        return _Tokens(encoding.ids, encoding.sequence_ids, encoding.type_ids)

    def _given(self, ids: tuple[int, ...], passage: Passage) -> _Tokens:
        """A special token at either end outlasts truncation, as if the tokenizer had added it."""
        if len(ids) > MAX_PROMPT_BYTES:
            raise _refusal(passage, f"is too long: it has {len(ids)} tokens")
        texts: list[int | None] = [0] * len(ids)
        for end in (0, -1) if ids else ():
            texts[end] = None if ids[end] in self._special_ids else 0
        return _Tokens(list(ids), texts, [0] * len(ids))

    def _truncate(self, tokens: _Tokens, passage: Passage, truncation: int | None) -> None:
        context_tokens = self._plan.context_tokens
        lengths = [tokens.texts.count(text) for text in range(1 if passage.pair is None else 2)]
        limits = [*lengths[:-1], min(lengths[-1], passage.most_document_tokens or lengths[-1])]
        if truncation:
            added = len(tokens.ids) - sum(lengths)
            room = (context_tokens if truncation < 0 else min(truncation, context_tokens)) - added
            if room < 1:
                reason = f"`truncate_prompt_tokens` leaves no room for text beside the {added} special tokens."
                raise Unrunnable(reason, "truncate_prompt_tokens")
            limits = _share(room, limits)
        for text, limit in enumerate(limits):
            tokens.cut(text, limit, passage.truncation_side or self._encoder.truncation_side)

    def _check(self, ids: list[int], passage: Passage) -> None:
        context_tokens, vocab_size = self._plan.context_tokens, self._plan.model.vocab_size
        if not ids:
            raise _refusal(passage, "is empty")
        if len(ids) > context_tokens:
            raise self._too_long(passage, len(ids))
        for token in (min(ids), max(ids)):
            if not 0 <= token < vocab_size:
                raise _refusal(passage, f"has the token id {token}, outside the vocabulary, 0 to {vocab_size - 1}")

    def _too_long(self, passage: Passage, tokens: int | str) -> Unrunnable:
        limit = describe_limit(self._plan.context_tokens)
        reason = f"{limit}, and `{passage.field}` has {tokens}. `truncate_prompt_tokens: -1` cuts it to fit."
        return Unrunnable(reason, param_of(passage.field))

    def _count(self, prompt: str, passage: Passage) -> int:
        """The tokens that a prompt takes, with those that are added before it."""
        ids = self._encoder.encode(prompt, add_special_tokens=passage.add_special_tokens) if prompt else ()
        return len(ids) - (ids[-1] in self._special_ids) if ids else 0


def _share(room: int, lengths: list[int]) -> list[int]:
    """Of two texts the longer is cut first, and it gets the odd token."""
    if len(lengths) == 1 or sum(lengths) <= room:
        return [min(room, length) for length in lengths]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def _refusal(passage: Passage, fault: str) -> Unrunnable:
    return Unrunnable(f"`{passage.field}` {fault}.", param_of(passage.field))
