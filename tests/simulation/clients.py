"""Simulated clients. Each knows its right answer, and checks every delta as it comes."""

from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from greenroom.messages.adapters import Adapter
from greenroom.messages.cast import Actor
from greenroom.messages.model import pages_for
from greenroom.messages.prompts import Settings, Text, TokenIds
from greenroom.messages.requests import Cancel, Delta, Failed, Request
from greenroom.messages.sampling import Sampling
from greenroom.messages.structure import Constraint
from greenroom.models.runner import Chunk
from tests import toy_media, toys
from tests.models.tables import Tables

POISONS = (toys.CRASHES, toys.RAISES, toys.GIVES_NAN)


@dataclass
class Client:
    request: Request
    gateway: object = None
    deltas: list = field(default_factory=list)
    outcome: str | None = None
    expected: tuple | None = None  # None for a request that must fail.


def right_answer(plan, request):
    """Tokens and logprobs, the prompt's first, and the text, worked out with no scheduler, cache or streaming."""
    ids, spans = toy_media.unpack(request.prompt.ids)
    settings, prompt = request.settings, list(ids)
    groups, longest = plan.model.cache_groups, len(prompt) + settings.max_tokens - 1
    pages, regime = len(groups) * pages_for(longest), int(longest > (plan.model.short_rope_tokens or longest))
    model = toys.ToyModel(replace(plan, kv_pages=pages, state_slots=1))
    tables = Tables(groups, range(pages)).for_chunk(0, longest)
    model.adapters.place(0, int(settings.adapter.digest) if settings.adapter else 0)
    chunk_of = partial(Chunk, regime=regime, adapter=0, spans=spans)
    picks, output, data, computed = [], [], b"", 0
    if settings.prompt_logprobs is not None and prompt[1:]:
        (pick,) = model.run([chunk_of(prompt, 0, tables, None, targets=prompt[1:])])
        picks = [(token, score.chosen) for token, score in zip(prompt[1:], pick.scores, strict=True)]
    while len(output) < settings.max_tokens:
        chunk = chunk_of((prompt + output)[computed:], computed, tables, Sampling(seed=request.seed))
        if settings.constraint:
            chunk = chunk._replace(allowed=toys.ToyGuide(None).mask(output))
        if settings.frequency_penalty:
            chunk = chunk._replace(counts={token: output.count(token) for token in prompt + output})
        (pick,) = model.run([chunk])
        computed = len(prompt + output)
        output.append(pick.token)
        picks.append((pick.token, pick.logprobs.chosen))
        if pick.token == toys.EOS and (settings.constraint or not settings.ignore_eos):
            break
        data += b"" if pick.token == toys.EOS else toys.PIECES[pick.token]
        if stop := next((stop.encode() for stop in settings.stop if stop.encode() in data), None):
            return picks, data.partition(stop)[0].decode(errors="replace")
    return picks, data.decode(errors="replace")


class Clients:
    def __init__(self, world):
        self.world = world
        self.all = {}
        world.on_client = self._hear
        rng = world.rng
        self.prefixes = [[rng.randrange(1, len(toys.PIECES)) for _ in range(64)] for _ in range(2)]

    @property
    def open(self):
        return [client for client in self.all.values() if client.outcome is None]

    def random_request(self, poison_odds=0.0):
        rng, room = self.world.rng, self.world.plan.context_tokens
        prefix = rng.choice(self.prefixes)[: rng.choice((0, 15, 16, 32, 33, 48))]
        ids = prefix + [rng.randrange(1, 4) for _ in range(rng.choice((0, 1, 1, 5, 17)))] or [1]
        ids = self._with_spans(ids) if self.world.plan.model.senses else ids
        if source_tokens := self.world.plan.model.source_tokens:
            ids = [rng.choice((toy_media.RED, toy_media.BLUE))] * source_tokens + ids[-40:]
        if rng.random() < poison_odds:
            ids.insert(rng.randrange(source_tokens, len(ids) + 1), rng.choice(POISONS))
        settings = Settings(
            max_tokens=rng.randint(1, min(room - len(ids), 48)),
            ignore_eos=rng.random() < 0.2,
            stop=rng.choice(((), (), ("abb",), ("b c",))),
            stop_token_ids=(toys.CRASHES,),  # Never sampled. With it, the scheduler must guess the answer's length.
            constraint=Constraint("regex", "toy") if rng.random() < 0.2 and toy_media.BOTH_WAYS not in ids else None,
            frequency_penalty=rng.choice((0, 0, 1)),
            prompt_logprobs=rng.choice((None, None, None, 0)),
            priority=rng.choice((0, 0, 1)),
            retention_s=300 * (len(ids) % 3 == 0),
        )
        if self.world.plan.adapter_slots:  # One name, as if it were replaced again and again.
            digest = toys.UNREADABLE if rng.random() < poison_odds else rng.choice(("", "1", "1", "2", "3"))
            settings = replace(settings, adapter=Adapter("toy", digest) if digest else None)
        prompt = Text(toys.CRASHES_TOKENIZER) if rng.random() < poison_odds / 4 else TokenIds(tuple(ids))
        return Request("", prompt, settings, seed=rng.randrange(3), tenant=rng.choice(("a", "a", "b")))

    def _with_spans(self, ids):
        rng, whole_tokens = self.world.rng, self.world.plan.model.whole_tokens
        if whole_tokens and rng.random() < 0.2:
            return [*ids[: rng.choice((1, 17, whole_tokens - 2))], toy_media.BOTH_WAYS]
        pictures = toy_media.PICTURES if whole_tokens else (toy_media.RED, toy_media.BLUE)
        for picture in rng.sample(pictures, rng.randrange(3)):
            place = min(rng.choice((0, 14, 14, 99)), len(ids) - 1)
            ids[place:place] = [picture] * rng.choice((1, 19, 35, 35))
        return ids[-80:]

    def ask(self, request):
        """Returns None if no gateway is taking requests."""
        gateway = self.world.player(Actor.GATEWAY)
        if not (gateway and gateway.running and gateway.core.roster.version):
            return None
        client = self.enrol(request, gateway)
        self.world.turn(gateway, client.request)
        return client

    def enrol(self, request, gateway=None):
        number = len(self.all) + 1
        client = Client(replace(request, id=f"r{number}", arrived_ns=number), gateway)
        readable = request.settings.adapter != Adapter("toy", toys.UNREADABLE)
        if readable and isinstance(request.prompt, TokenIds) and not set(POISONS).intersection(request.prompt.ids):
            client.expected = right_answer(self.world.plan, request)
            ids, _ = toy_media.unpack(request.prompt.ids)
            unscored = ids[: None if request.settings.prompt_logprobs is None else 1]
            self.world.truths[client.request.id] = [*unscored, *(token for token, _ in client.expected[0])]
        self.all[client.request.id] = client
        return client

    def hang_up(self, client):
        client.outcome = "cancelled"
        if client.gateway.running:
            self.world.turn(client.gateway, Cancel(client.request.id))

    def resume_the_cut(self):
        for client in self.open:
            if not client.gateway.running and self.ask(client.request):
                client.outcome = "resumed"

    def _hear(self, gateway, message):
        if not isinstance(message, Delta | Failed):
            return
        client = self.all[message.id]
        assert client.outcome is None, f"{message} came after the request had ended"
        if isinstance(message, Failed):
            client.outcome = message.kind
            self._check_failure(client, message, gateway)
            return
        assert client.expected, "a poison request got a token"
        client.deltas.append(message)
        scorings = [scoring for delta in client.deltas for scoring in (*delta.prompt_scorings, delta.scoring)]
        picks, text = [(s.chosen.token, s.chosen.logprob) for s in scorings], "".join(d.text for d in client.deltas)
        assert picks == client.expected[0][: len(picks)], f"{message.id} got a wrong, lost or repeated token"
        assert client.expected[1].startswith(text), f"{message.id} got wrong text"
        if message.finish_reason:
            assert (picks, text) == client.expected, f"{message.id} ended early"
            client.outcome = "finished"

    def _check_failure(self, client, failed, gateway):
        if failed.kind == "unavailable":
            assert gateway.core.roster.problem, "a request was refused by a healthy server"
        elif client.expected:
            # Two kills that each find it alone at one place can't be told from poison.
            assert self.world.blamed_alone[failed.id] >= 2, f"an innocent request failed: {failed}"
