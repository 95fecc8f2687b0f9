"""Stand-ins for the model and the tokenizer, so that the real cores run in microseconds."""

from functools import partial

from msgspec.structs import replace

from greenroom.kernels.step import ALL_RULED_OUT, NO_ADAPTER, NOT_FINITE
from greenroom.messages.layout import Layout
from greenroom.messages.media import Senses
from greenroom.messages.model import PAGE_TOKENS, SLOTS_PER_SEAT, CacheGroup, ModelInfo, pages_for
from greenroom.messages.plan import Plan
from greenroom.messages.sampling import Logprobs
from greenroom.messages.speculation import Speculation
from greenroom.messages.tiers import Tiering
from greenroom.models.dialects import Dialect
from greenroom.models.grammar import GrammarError
from greenroom.models.runner import Pick
from greenroom.models.towers.gallery import Gallery, Supply
from greenroom.models.vocabulary import Vocabulary
from tests.toy_media import seen_ahead

EOS = 0
PIECES = [b"<eos>", b"a", b"b", b" c", b"ab", b"\xe2", b"\x82", b"\xac", *(bytes([100 + n]) for n in range(20))]
# A prompt with one of these tokens does harm. The model never samples them.
CRASHES, RAISES, GIVES_NAN = range(len(PIECES), len(PIECES) + 3)
CRASHES_TOKENIZER = "poison"
BAD_PATTERN = "uncompilable"
UNREADABLE = "unreadable"  # An adapter's digest. Any other is a number, which stands for its weights.
VOCABULARY = Vocabulary(PIECES, frozenset({EOS}))
NAN = None


class Segfault(BaseException):
    """The end of the process that raises it. No `except Exception` can stop it."""


def toy_groups(kinds):
    """From words such as "full sliding:20 recurrent", where a number is a window."""
    words = [word.partition(":") for word in kinds.split()]
    groups = [CacheGroup(kind, (layer,), int(window or 0)) for layer, (kind, _, window) in enumerate(words)]
    start = max(pages_for(group.window) * PAGE_TOKENS * (group.kind == "cross") for group in groups)
    return tuple(group if group.kind == "cross" else replace(group, start=start) for group in groups)


def toy_plan(
    *,
    pages=64,
    context_tokens=128,
    step_tokens=32,
    seats=8,
    kinds="full",
    cached_slots=16,
    short_rope=None,
    adapter_slots=0,
    draft_tokens=0,
    tiers="",
    frames=8,
    senses=False,
    whole_tokens=0,
    step_patches=64,
    encoded_tokens=64,
    stages=1,
):
    groups, seats = toy_groups(kinds), min(seats, step_tokens)
    model = ModelInfo("Toy", "float32", GIVES_NAN + 1, context_tokens, groups, 1 << 20, 1 << 10, "toy", "", "")
    model = replace(model, short_rope_tokens=short_rope, whole_tokens=whole_tokens)
    model = replace(model, senses=Senses(("image",), 1, 1, 1)) if senses else model
    plan = Plan("toy", "", model, context_tokens, pages, step_tokens, seats, 1, "toy", layout=Layout(pipeline=stages))
    plan = replace(plan, adapter_slots=adapter_slots, step_patches=step_patches, encoded_tokens=encoded_tokens)
    if tiers:
        sizes = frames, frames * ("recurrent" in kinds)
        batches = tuple(size // 4 for size in sizes)
        plan = replace(plan, tiering=Tiering(sizes, batches, host="host" in tiers, disk_bytes=int("disk" in tiers)))
    plan = replace(plan, speculation=Speculation(num_speculative_tokens=draft_tokens)) if draft_tokens else plan
    return replace(plan, state_slots=seats * SLOTS_PER_SEAT + cached_slots) if "recurrent" in kinds else plan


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


class ToyRack(dict):
    """An executor's adapter slots."""

    def __init__(self):
        super().__init__({NO_ADAPTER: 0})

    def place(self, slot, packed):
        self[slot] = packed


def fetch_toy_adapter(rack, digest):
    return int(digest)


class ToyModel:
    """What it writes for a token depends on all that it reads back before it.

    So the answer changes with any page or state that is wrong, given away too soon, or advanced twice by one token.
    """

    can_crash = True

    def __init__(self, plan):
        self._groups = plan.model.cache_groups
        self.pages = {page: [-page] * PAGE_TOKENS for page in range(plan.kv_pages)}
        self.slots = {slot: [-slot] for slot in range(plan.state_slots)}
        self.computed_tokens = self.largest_step_tokens = 0
        self.encoded = []  # The spans of each call of the tower.
        self._supply = Supply(lambda digest: {}, plan.step_patches, plan.encoded_tokens)
        self.restart()

    def restart(self):
        """What is in an executor's own memory, and not in the arena, goes with it."""
        self.adapters, self._gallery = ToyRack(), Gallery(self._encode, self._supply)

    def _encode(self, pieces):
        self.encoded.append([piece.span for piece in pieces])
        return pieces

    def check(self, chunks):
        if any(RAISES in chunk.tokens for chunk in chunks):
            raise ValueError("a request that the model can't run")

    def launch(self, chunks):
        self.largest_step_tokens = max(self.largest_step_tokens, sum(len(chunk.tokens) for chunk in chunks))
        self._gallery.encodings_for(chunks)
        picks = self.run(chunks)
        return lambda: picks

    def run(self, chunks):
        return [self._run(chunk) for chunk in chunks]

    def _run(self, chunk):
        self.computed_tokens += len(chunk.tokens)
        if CRASHES in chunk.tokens and self.can_crash:
            raise Segfault
        self.check([chunk])
        layers = enumerate(zip(self._groups, chunk.pages, strict=True))
        states = list(zip(*(self._mix(chunk, layer, *own) for layer, own in layers), strict=True))
        if chunk.sampling is None and not chunk.targets:
            return None
        if NAN in states[-1 - len(chunk.drafts)]:
            return Pick(NOT_FINITE, None)
        scores = tuple(_logprobs(hash(pair)) for pair in zip(states, chunk.targets, strict=False))
        if chunk.sampling is None:
            return Pick(0, None, scores)
        picks = map(partial(_pick, chunk.sampling), states[-chunk.picked_rows :], chunk.steers())
        return next(picks)._replace(scores=scores).verify(chunk.drafted, picks)

    def recall(self, tables, position):
        """All that the token at this position would read."""
        return [self._read(group, table, position) for group, table in zip(self._groups, tables, strict=True)]

    def _read(self, group, table, position):
        if group.kind == "recurrent":
            return self.slots[table[0]][:] if position else []
        first, position = _first_seen(group, position), min(position, _end_of(group, position))
        pages = table[first // PAGE_TOKENS : pages_for(position)] if first < position else ()
        values = [value for page in pages for value in self.pages[page]]
        return values[first % PAGE_TOKENS :][: position - first]

    def _mix(self, chunk, layer, group, table):
        """Returns what each token writes."""
        seen, written = self._read(group, table, chunk.start), []
        weights = layer, chunk.regime + 2 * self.adapters.get(chunk.adapter, -1)
        for position, token in enumerate(chunk.tokens, chunk.start):
            if not group.start <= position < _end_of(group, position + 1):  # It keeps nothing of this token.
                written.append(NAN if NAN in seen else hash(tuple(seen)))
                continue
            del seen[: len(seen) - (position - _first_seen(group, position))]
            own = token, position, *seen_ahead(chunk, position)
            value = NAN if token == GIVES_NAN or NAN in seen else hash((*weights, *own, *seen))
            if group.kind == "recurrent":
                self.slots[table[1]][0] = value
            else:
                self.pages[table[position // PAGE_TOKENS]][position % PAGE_TOKENS] = value
            seen.append(value)
            written.append(value)
        return written


def _pick(sampling, state, steer):
    draw = hash((state, sampling.seed, sampling.choice, frozenset((steer.counts or {}).items())))
    allowed = -1 if steer.allowed is None else int.from_bytes(steer.allowed, "little")
    tokens = [token for token in range(len(PIECES)) if allowed >> token & 1 and token not in steer.banned]
    return Pick(tokens[draw % len(tokens)] if tokens else ALL_RULED_OUT, _logprobs(draw))


def _first_seen(group, position):
    """Written apart from `CacheGroup.first_page`, so that it can catch that out."""
    if group.kind == "chunked":
        return position // group.window * group.window
    reach = {"sliding": group.window - 1, "recurrent": 1}.get(group.kind, position)
    return min(position, max(group.start, position - reach))


def _end_of(group, position):
    return group.window if group.kind == "cross" else position


class ToyGuide:
    """Any grammar allows a few tokens that depend on the whole answer so far, and only EOS after a dozen."""

    def __init__(self, grammar):
        pass

    def mask(self, output_ids):
        bits = (hash(tuple(output_ids)) & 0xFFFF_FFF8 | 0b110) if len(output_ids) < 12 else 1 << EOS
        return bits.to_bytes(4, "little")


def check_toy_grammar(grammar):
    if BAD_PATTERN in grammar.source:
        raise GrammarError("a toy grammar that doesn't compile")


def _logprobs(draw):
    return Logprobs(-(draw % 1000) / 100)
