from greenroom.actors.runtime.board import Board
from greenroom.actors.scheduler import Scheduler
from greenroom.actors.scheduler.queue import MOST_OVERTAKINGS
from greenroom.messages.cast import Actor, Member, Roster
from greenroom.messages.pages import Commit, Grant, Match, Matched, Release, Want
from greenroom.messages.requests import Cancel, Census, Job, Load, Sequence, Stopping
from greenroom.messages.sampling import Sampling
from greenroom.messages.steps import Resume, Sample, Sampled, Step, Tokens
from tests.toys import toy_plan


class Bench:
    """A scheduler whose KV manager has nothing cached and answers at once."""

    def __init__(self, **sizes):
        self.scheduler = Scheduler(toy_plan(**sizes), Board())
        self.scheduler.state.forecast.least_tokens = 1
        self.free = list(range(self.scheduler.plan.kv_pages))
        self.committed = {}
        self.sent = []
        self.tell(Roster(1, tuple(Member(actor, 1, actor) for actor in Actor)))

    def tell(self, *messages):
        for _, message, _ in self.scheduler.handle(*messages):
            self.sent.append(message)
            match message:
                case Match():
                    self.tell(Matched(message.id, message.admission, ((),)))
                case Want():
                    granted, self.free = self.free[: message.count], self.free[message.count :]
                    self.tell(Grant(0, tuple(granted)))
                case Commit():
                    self.committed.setdefault(message.id, []).extend(message.pages[0])
                case Release():
                    self.free += self.committed.pop(message.id, [])

    def ask(self, name, prompt_tokens=4, max_tokens=50, priority=0, **job):
        job = Job((1,) * prompt_tokens, Sampling(), Stopping(max_tokens, eos_ids=(0,)), priority=priority, **job)
        self.tell(Sequence(name, 1, 1, len(self.sent), job))

    def finish_step(self):
        step = self.scheduler.state.in_flight[0]
        tracks = {track.id: track for track in self.scheduler.state.running}
        ended = [
            run.id for run in step.runs if run.id in tracks and run.start + run.count == len(tracks[run.id].tokens)
        ]
        self.tell(Sampled(step.number, tuple(Sample(name, 5) for name in ended)))

    def all(self, kind):
        return [message for message in self.sent if isinstance(message, kind)]

    def runs(self):
        return [[(run.id, run.start, run.count) for run in step.runs] for step in self.all(Step)]


def test_the_next_step_is_planned_while_one_runs():
    bench = Bench()
    bench.ask("a")
    assert bench.runs() == [[("a", 0, 4)], [("a", 4, 1)]]


def test_a_prompt_is_cut_to_the_budget():
    bench = Bench(step_tokens=20)
    bench.ask("a", prompt_tokens=50, max_tokens=1)
    bench.finish_step()
    assert bench.runs() == [[("a", 0, 20)], [("a", 20, 20)], [("a", 40, 10)]]


def test_the_youngest_sequence_yields_when_pages_run_out():
    bench = Bench(pages=4)
    bench.ask("old", prompt_tokens=14)
    bench.ask("young", prompt_tokens=14)
    while not bench.scheduler.state.preemptions:
        bench.finish_step()
    assert bench.all(Release) == [Release("young")]
    while bench.scheduler.state.in_flight:
        bench.finish_step()
    for name in ("old", "young"):
        assert [sample.id for tokens in bench.all(Tokens) for sample in tokens.samples].count(name) == 50


def test_a_lower_priority_number_is_admitted_first():
    bench = Bench(seats=1)
    for name, priority in [("busy", 0), ("late", 5), ("usual", 0), ("urgent", -3), ("usual too", 0)]:
        bench.ask(name, priority=priority)
    for _ in range(4):
        bench.tell(Cancel(bench.all(Match)[-1].id))
    assert [match.id for match in bench.all(Match)] == ["busy", "urgent", "usual", "usual too", "late"]


def test_an_endless_supply_of_urgent_requests_starves_nobody():
    bench = Bench(seats=1)
    bench.ask("busy")
    bench.ask("patient", priority=10**9)
    for number in range(MOST_OVERTAKINGS + 1):
        bench.ask(f"urgent {number}", priority=-number)
        bench.tell(Cancel(bench.all(Match)[-1].id))
    assert bench.all(Match)[-1].id == "patient"


def test_a_prompt_that_is_scored_reads_no_cache():
    bench = Bench()
    bench.ask("plain", prompt_tokens=40)
    bench.ask("scored", prompt_tokens=40, prompt_logprobs=0)
    assert [len(match.tokens) for match in bench.all(Match)] == [40, 0]


def test_a_paused_sequence_is_left_out_until_it_is_resumed():
    bench = Bench()
    bench.ask("a")
    bench.tell(Sampled(1, (Sample("a", paused=True),)), Sampled(2, ()))
    assert len(bench.runs()) == 2
    bench.tell(Resume("a"))
    assert bench.runs()[2] == [("a", 3, 1)]


def test_a_census_counts_seats_queue_and_pages():
    bench = Bench(seats=1)
    for name in "abc":
        bench.ask(name, prompt_tokens=20)
    bench.tell(Census(1))
    assert bench.all(Load) == [Load(running=1, waiting=2, used_pages=2)]


def test_a_crowd_of_streams_does_not_keep_a_prompt_from_its_pages():
    bench = Bench(pages=4000, step_tokens=512, seats=321)
    for number in range(320):
        bench.ask(f"stream {number}", prompt_tokens=1 + number % 16, max_tokens=100)
    for _ in range(10):
        bench.finish_step()
    bench.ask("late", prompt_tokens=17)
    for _ in range(3):
        bench.finish_step()
    assert "late" in [sample.id for tokens in bench.all(Tokens) for sample in tokens.samples]
