"""Grammars compiled against a vocabulary. Compiling and masking release the GIL."""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from pathlib import Path

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from greenroom.models.grammar.errors import GrammarError
from greenroom.models.vocabulary import Vocabulary, load_vocabulary

# All of these count work and not time, so a grammar fails at the same token on every attempt or never.
_LIMITS = LLParserLimits(verbose_errors=False)

_KEPT_GRAMMARS = 8
_COMPILE_STACK_BYTES = 128 << 20  # Address space. Only the pages that are touched cost memory.
_STACK_SIZE_LOCK = threading.Lock()

# These point into the grammar that we wrote, which the client has never seen.
_POSITION_AND_LISTING = re.compile(r"^(?:at )?\d+\(\d+\): |\n *\d+ \| .*|\n *\^+(?=\n|$)")


class Guide:
    """One answer's place in its grammar. For one thread at a time."""

    def __init__(self, start: Callable[[], LLMatcher], mask_bytes: int) -> None:
        self._start = start
        self._mask_bytes = mask_bytes
        self._start_over()

    def _start_over(self) -> None:
        self._matcher = self._start()
        self._consumed: list[int] = []
        self._mask: bytes | None = None
        self._strayed = False

    def mask(self, output_ids: Sequence[int]) -> bytes:
        """Bit t%8 of byte t//8 says whether token t may follow. The ids may take back some of the last call's."""
        ids = list(output_ids)
        if self._mask is not None and ids == self._consumed:
            return self._mask
        self._mask = None
        mask = self._move_to(ids)
        # Not every grammar can go back, and a way that the answer never took may have used up a limit.
        if self._matcher.is_error() and self._strayed:
            self._start_over()
            mask = self._move_to(ids)
        if self._matcher.is_error():
            raise GrammarError(_explain(self._matcher.get_error()))
        self._mask = mask[: self._mask_bytes]
        return self._mask

    def _move_to(self, ids: list[int]) -> bytes:
        shared = min(len(ids), len(self._consumed))
        while ids[:shared] != self._consumed[:shared]:
            shared -= 1
        if shared < len(self._consumed):
            self._strayed = True
            self._matcher.rollback(len(self._consumed) - shared)
        for token in ids[shared:]:
            self._matcher.consume_token(token)
        self._consumed = ids
        return self._matcher.compute_bitmask()


class Grammars:
    def __init__(self, vocabulary: Vocabulary, vocab_size: int, eos_ids: tuple[int, ...]) -> None:
        self._mask_bytes = (vocab_size + 7) // 8
        self._tokenizer = None
        self._compiled = lru_cache(_KEPT_GRAMMARS)(_Compiled)
        if eos_ids := tuple(token for token in eos_ids if token < vocab_size):
            tokens = TokenizerWrapper(_Tokens(vocabulary, vocab_size, eos_ids))
            self._tokenizer = LLTokenizer(tokens, eos_token=list(eos_ids))

    def check(self, grammar: str) -> None:
        self.guide(grammar).mask(())

    def guide(self, grammar: str) -> Guide:
        if self._tokenizer is None:
            raise GrammarError("This model has no end-of-sequence token, so a constrained answer could not end.")
        return Guide(self._compiled(self._tokenizer, grammar).copy, self._mask_bytes)


@cache
def load_grammars(folder: Path, vocab_size: int, eos_ids: tuple[int, ...]) -> Grammars:
    return Grammars(load_vocabulary(folder), vocab_size, eos_ids)


class _Compiled:
    """Compiled once, however many choices or turns ask for it together."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self._matcher = cache(lambda: _compile(tokenizer, grammar))
        self._lock = threading.Lock()

    def copy(self) -> LLMatcher:
        with self._lock:
            matcher = self._matcher().deep_copy()  # It shares nothing, so no answer's limits depend on another's work.
        if matcher.is_error():
            raise GrammarError(_explain(matcher.get_error()))
        return matcher


class _Tokens:
    """The detokenizer's own bytes for each token, so that a grammar constrains exactly the text that is sent."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary, vocab_size: int, eos_ids: tuple[int, ...]) -> None:
        self.tokens = [vocabulary.piece(token) for token in range(vocab_size)]
        self.eos_token_id = eos_ids[0]
        self.special_token_ids = [token for token in {*vocabulary.special_ids, *eos_ids} if token < vocab_size]

    def __call__(self, text: bytes) -> list[int]:
        """llguidance tokenizes only to force tokens, which every grammar here turns off."""
        return []


def _compile(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """On a thread of its own, since the deepest grammar within the limits overflows a usual stack."""
    with ThreadPoolExecutor(1, "compile") as pool:
        with _STACK_SIZE_LOCK:
            usual_bytes = threading.stack_size(_COMPILE_STACK_BYTES)
            try:
                matcher = pool.submit(LLMatcher, tokenizer, grammar, log_level=0, limits=_LIMITS)
            finally:
                threading.stack_size(usual_bytes)
        return matcher.result()


def _explain(error: str) -> str:
    cause = _POSITION_AND_LISTING.sub("", error.partition("\n<")[0]).strip()
    if cause.startswith("NoExtension"):
        cause = "no text can satisfy it"
    elif cause.startswith("oneOf"):
        cause = "the branches of a oneOf may overlap. Use anyOf, or give each branch a different const"
    return f"The constraint can't be enforced: {cause if len(cause) < 500 else f'{cause[:250]} … {cause[-250:]}'}"
