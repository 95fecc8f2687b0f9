"""Stand-ins for the model and the tokenizer, so that the real cores run in microseconds."""

from greenroom.messages.config import Plan
from greenroom.messages.model import PAGE_TOKENS, CacheGroup, ModelInfo
from greenroom.messages.sampling import Logprobs
from greenroom.models.runner import Pick
from greenroom.models.vocabulary import Vocabulary

EOS = 0
PIECES = [b"<eos>", b"a", b"b", b" c", b"ab", b"\xe2", b"\x82", b"\xac", *(bytes([100 + n]) for n in range(20))]
# A prompt with one of these tokens does harm. The model never samples them.
CRASHES, RAISES, GIVES_NAN = range(len(PIECES), len(PIECES) + 3)
CRASHES_TOKENIZER = "poison"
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

    def encode(self, text, *, add_special_tokens):
        if text == CRASHES_TOKENIZER:
            raise Segfault
        return [1 + ord(letter) % (len(PIECES) - 1) for letter in text]

    def render(self, chat, now_s):
        return "".join(part["text"] for message in chat.messages for part in message["content"])


class ToyModel:
    """What it writes for a token depends on all that it reads back before it, so any wrong page changes the answer."""

    def __init__(self, pages):
        self.arena = [[-page] * PAGE_TOKENS for page in range(pages)]
        self.computed_tokens = 0

    def run(self, chunks):
        return [self._run(chunk) for chunk in chunks]

    def _run(self, chunk):
        self.computed_tokens += len(chunk.tokens)
        if CRASHES in chunk.tokens:
            raise Segfault
        if RAISES in chunk.tokens:
            raise ValueError("a request that the model can't run")
        states = [self._attend(chunk, group, table) for group, table in enumerate(chunk.pages)]
        if chunk.sampling is None:
            return None
        if NAN in states:
            return Pick(-1, None)
        draw = hash((*states, chunk.sampling.seed, chunk.sampling.choice))
        return Pick(draw % len(PIECES), Logprobs(-(draw % 1000) / 100))

    def _attend(self, chunk, group, table):
        history = [value for page in table[: chunk.start // PAGE_TOKENS + 1] for value in self.arena[page]]
        state = group
        for value in history[: chunk.start]:
            state = NAN if NAN in (state, value) else hash((state, value))
        for position, token in enumerate(chunk.tokens, chunk.start):
            value = NAN if state is NAN or token == GIVES_NAN else hash((state, token, position))
            self.arena[table[position // PAGE_TOKENS]][position % PAGE_TOKENS] = value
            state = NAN if value is NAN else hash((state, value))
        return state
