"""Stand-ins for the model and the tokenizer, so that the real cores run in microseconds."""

from greenroom.kernels.step import ALL_RULED_OUT, NOT_FINITE
from greenroom.messages.config import Plan
from greenroom.messages.model import PAGE_TOKENS, CacheGroup, ModelInfo
from greenroom.messages.sampling import Logprobs
from greenroom.models.dialects import Dialect
from greenroom.models.grammar import GrammarError
from greenroom.models.runner import Pick
from greenroom.models.vocabulary import Vocabulary

EOS = 0
PIECES = [b"<eos>", b"a", b"b", b" c", b"ab", b"\xe2", b"\x82", b"\xac", *(bytes([100 + n]) for n in range(20))]
# A prompt with one of these tokens does harm. The model never samples them.
CRASHES, RAISES, GIVES_NAN = range(len(PIECES), len(PIECES) + 3)
CRASHES_TOKENIZER = "poison"
BAD_PATTERN = "uncompilable"
VOCABULARY = Vocabulary(PIECES, frozenset({EOS}))
NAN = None


class Segfault(BaseException):
    """The end of the process that raises it. No `except Exception` can stop it."""


def toy_plan(*, pages=64, context_tokens=128, step_tokens=32, seats=8, groups=1):
    cache_groups = tuple(CacheGroup("full", (layer,)) for layer in range(groups))
    model = ModelInfo("Toy", "float32", GIVES_NAN + 1, context_tokens, cache_groups, 1 << 20, 1 << 10, "toy", "", "")
    return Plan("toy", "", model, context_tokens, pages, step_tokens, min(seats, step_tokens), 1, "toy")


class ToyEncoder:
    eos_id = EOS
    longest_token_characters = 8
    dialect = Dialect.detect("", {})

    def encode(self, text, *, add_special_tokens):
        if text == CRASHES_TOKENIZER:
            raise Segfault
        return [1 + ord(letter) % (len(PIECES) - 1) for letter in text]

    def decode(self, ids):
        return b"".join(map(VOCABULARY.piece, ids)).decode(errors="replace")


class ToyModel:
    """What it writes for a token depends on all that it reads back before it, so any wrong page changes the answer."""

    def __init__(self, pages):
        self.arena = [[-page] * PAGE_TOKENS for page in range(pages)]
        self.computed_tokens = 0

    def check(self, chunks):
        if any(RAISES in chunk.tokens for chunk in chunks):
            raise ValueError("a request that the model can't run")

    def launch(self, chunks):
        picks = self.run(chunks)
        return lambda: picks

    def run(self, chunks):
        return [self._run(chunk) for chunk in chunks]

    def _run(self, chunk):
        self.computed_tokens += len(chunk.tokens)
        if CRASHES in chunk.tokens:
            raise Segfault
        self.check([chunk])
        groups = [self._attend(chunk, group, table) for group, table in enumerate(chunk.pages)]
        states = list(zip(*groups, strict=True))
        if chunk.sampling is None and not chunk.targets:
            return None
        if NAN in states[-1]:
            return Pick(NOT_FINITE, None)
        scores = tuple(_logprobs(hash(pair)) for pair in zip(states, chunk.targets, strict=False))
        if chunk.sampling is None:
            return Pick(0, None, scores)
        draw = hash((states[-1], chunk.sampling.seed, chunk.sampling.choice, frozenset((chunk.counts or {}).items())))
        allowed = -1 if chunk.allowed is None else int.from_bytes(chunk.allowed, "little")
        tokens = [token for token in range(len(PIECES)) if allowed >> token & 1 and token not in chunk.banned]
        return Pick(tokens[draw % len(tokens)] if tokens else ALL_RULED_OUT, _logprobs(draw), scores)

    def _attend(self, chunk, group, table):
        history = [value for page in table[: chunk.start // PAGE_TOKENS + 1] for value in self.arena[page]]
        state, states = group, []
        for value in history[: chunk.start]:
            state = NAN if NAN in (state, value) else hash((state, value))
        for position, token in enumerate(chunk.tokens, chunk.start):
            value = NAN if state is NAN or token == GIVES_NAN else hash((state, token, position))
            self.arena[table[position // PAGE_TOKENS]][position % PAGE_TOKENS] = value
            states.append(state := NAN if value is NAN else hash((state, value)))
        return states


class ToyGuide:
    """Any grammar allows a few tokens that depend on the whole answer so far, and only EOS after a dozen."""

    def __init__(self, grammar):
        self._seen = []

    def mask(self, output_ids):
        assert list(output_ids[: len(self._seen)]) == self._seen, "a guide can't take a token back"
        self._seen = list(output_ids)
        bits = (hash(tuple(output_ids)) & 0xFFFF_FFF8 | 0b110) if len(output_ids) < 12 else 1 << EOS
        return bits.to_bytes(4, "little")


def check_toy_grammar(grammar):
    if BAD_PATTERN in grammar.source:
        raise GrammarError("a toy grammar that doesn't compile")


def _logprobs(draw):
    return Logprobs(-(draw % 1000) / 100)
