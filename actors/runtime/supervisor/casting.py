"""The supervisor's decisions, with no process or clock in them: epochs, the cache generation and crash loops."""

from collections import Counter, defaultdict

from greenroom.messages.cast import STARTING, Actor, Crash, Member, Progress, Roster, Suspect, Verdict

_FREE_DEATHS = 4  # So many in a row are answered with no delay: a poison request takes about as many to convict.
_CRASH_LOOP_DEATHS = 10
_LONGEST_BACKOFF_S = 5.0


class Casting:
    def __init__(self) -> None:
        self.problem: str | None = STARTING
        self.stalled = False  # From when an actor has no understudy, or has to wait for its next try, until a canary.
        self.restarts: Counter[Actor] = Counter()
        self.version = 0
        self.lasting_arena = True
        self._members: list[Member] = []
        self._epochs: Counter[Actor] = Counter()
        # Counted apart for each request that was alone at one, since many poison requests are no crash loop.
        # An actor that can run nothing dies on the canary, or on nobody, every time.
        self._deaths_in_a_row: defaultdict[Actor, Counter[str | None]] = defaultdict(Counter)
        self._crashes: list[Crash] = []
        self._generation = 0

    def seat(self, actor: Actor, address: str) -> Member:
        """Call this only once the actor's last incarnation has been reaped, unless that is a draining gateway."""
        if actor is Actor.EXECUTOR and self._epochs[actor] and not self.lasting_arena:  # The cache went with the last.
            self._generation += 1
        self._epochs[actor] += 1
        self._members.append(member := Member(actor, self._epochs[actor], address, self.restarts[actor]))
        return member

    def admit(self, gateway: Member) -> None:
        """A gateway is numbered by the server, and not by each cast."""
        self._members.append(gateway)

    def unseat(self, member: Member) -> None:
        self._members.remove(member)

    def died(
        self, actor: Actor, suspects: tuple[Suspect, ...] = (), *, own_fault: bool = False, from_outside: bool = False
    ) -> None:
        """An incarnation ended without being asked to, or could not start."""
        self.restarts[actor] += 1
        self._deaths_in_a_row[actor][suspects[0].id if len(suspects) == 1 else None] += 1
        if suspects:
            self._crashes.append(Crash(actor, suspects, from_outside))
        if actor is Actor.EXECUTOR and own_fault:  # Whatever brought it down may have written anywhere in the KV.
            self._generation += 1
        self.stalled |= self.backoff_s(actor) > 0
        if self._deaths(actor) >= _CRASH_LOOP_DEATHS:
            self.problem = f"The {actor} keeps crashing."

    def hear(self, news: Progress | Verdict) -> None:
        match news:
            case Progress():  # A stream needs no tokenizer, so it says nothing of one.
                for actor in self._deaths_in_a_row.keys() - {Actor.TOKENIZER}:
                    del self._deaths_in_a_row[actor]
            case Verdict(error=None):
                self._deaths_in_a_row.clear()
                self.problem = None
                self.stalled &= {member.actor for member in self._members} != set(Actor)
            case Verdict(error=error):
                self.problem = f"A test request failed. {error}"

    def backoff_s(self, actor: Actor) -> float:
        excess = self._deaths(actor) - _FREE_DEATHS
        return min(0.05 * (1 << min(excess, 8)), _LONGEST_BACKOFF_S) if excess > 0 else 0.0

    def next_roster(self) -> Roster:
        self.version += 1
        crashes, self._crashes = tuple(self._crashes), []
        return Roster(self.version, tuple(self._members), self._generation, crashes, self.problem, self.stalled)

    def _deaths(self, actor: Actor) -> int:
        return max(self._deaths_in_a_row[actor].values(), default=0)
