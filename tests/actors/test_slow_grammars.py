"""With real threads: while one request's grammar takes as long as it likes, the others are served."""

import asyncio
import threading
import time

import pytest

from greenroom.actors.executor import Executor
from greenroom.actors.runtime.board import Board
from greenroom.actors.tokenizer import Tokenizer
from greenroom.actors.tokenizer.jobs import JobMaker
from greenroom.messages.backstage import Slow
from greenroom.messages.prompts import Settings, TokenIds
from greenroom.messages.requests import Encoded, Request
from greenroom.messages.sampling import Sampling
from greenroom.messages.steps import Grammar, Join, Resume, Rules, Run, Step, Terms
from greenroom.messages.structure import Constraint
from greenroom.models.generation import GenerationDefaults
from tests.toys import VOCABULARY, ToyEncoder, ToyModel, fetch_toy_adapter, toy_plan

PLAN = toy_plan()


class Gate:
    """A guide, and a check, that can be held up."""

    def __init__(self):
        self.open = threading.Event()
        self.burn_s = 0

    def mask(self, anything):
        assert self.open.wait(60)
        until_s = time.thread_time() + self.burn_s
        while time.thread_time() < until_s:
            pass
        return b"\x08"


@pytest.fixture
async def news():
    """Starts a core's backstage, and gives the queue of what that tells the core."""
    tasks = []

    def listen(core):
        queue = asyncio.Queue()
        tasks.append(asyncio.create_task(core.backstage.attach(queue.put_nowait).run()))
        return queue

    yield listen
    for task in tasks:
        task.cancel()


def said(core, *messages):
    return [send.message for send in core.handle(*messages)]


def join(name, page, grammar=None):
    return Join(name, (1, 2), 0, ((page,),), Terms(Sampling(), 2, rules=Rules(grammar)))


def step(executor, *runs):
    (sampled,) = said(executor, Step(1, runs))
    return {sample.id: "paused" if sample.paused else "token" for sample in sampled.samples}


async def test_the_tokenizer_answers_others_while_a_grammar_compiles(news):
    gate, prompt = Gate(), TokenIds((1,))
    tokenizer = Tokenizer(PLAN, Board(), JobMaker(PLAN, ToyEncoder(), VOCABULARY, GenerationDefaults()), gate.mask)
    heard = news(tokenizer)
    assert said(tokenizer, Request("slow", prompt, Settings(constraint=Constraint("regex", "a")))) == []
    assert [answer.id for answer in said(tokenizer, Request("plain", prompt, Settings()))] == ["plain"]
    gate.open.set()
    (answer,) = said(tokenizer, await heard.get())
    assert (type(answer), answer.id) == (Encoded, "slow")


async def test_the_executor_steps_on_while_a_grammar_compiles_or_a_mask_is_slow(news):
    gate = Gate()
    executor = Executor(PLAN, Board(), ToyModel(PLAN), lambda grammar: gate, fetch_toy_adapter)
    heard = news(executor)
    said(executor, join("slow", 0, Grammar("", (0,))), join("plain", 1))
    assert step(executor, Run("slow", 0, 2), Run("plain", 0, 2)) == {"slow": "paused", "plain": "token"}
    gate.open.set()
    assert said(executor, await heard.get()) == [Resume("slow")]

    gate.burn_s = 0.02
    assert step(executor, Run("slow", 1, 1), Run("plain", 2, 1)) == {"slow": "token", "plain": "token"}
    assert await heard.get() == Slow("slow")
    gate.open.clear()
    said(executor, Slow("slow"))
    assert step(executor, Run("slow", 2, 1), Run("plain", 3, 1)) == {"slow": "paused", "plain": "token"}
    gate.open.set()


async def test_a_suspect_is_tried_only_once_no_mask_can_share_the_blame(news):
    gate, model, seen = Gate(), ToyModel(PLAN), []
    executor = Executor(PLAN, Board(), model, lambda grammar: gate, fetch_toy_adapter)
    news(executor)
    said(executor, join("slow", 0, Grammar("", (0,))), join("suspect", 1))
    model.check = lambda chunks: seen.append((gate.open.is_set(), [suspect.id for suspect in executor.board.suspects]))
    threading.Timer(0.05, gate.open.set).start()
    said(executor, Step(1, (Run("suspect", 0, 2),), solo=True))
    assert seen == [(True, ["suspect"])]


async def test_choices_that_share_a_grammar_take_one_thread_and_leave_the_rest_to_others(news):
    gate, tried = Gate(), []

    def check(grammar):
        tried.append(grammar)
        if "slow" in grammar.source:
            gate.mask(grammar)

    def request(name, regex):
        return Request(name, TokenIds((1,)), Settings(constraint=Constraint("regex", regex)))

    tokenizer = Tokenizer(PLAN, Board(), JobMaker(PLAN, ToyEncoder(), VOCABULARY, GenerationDefaults()), check)
    heard, choices = news(tokenizer), [f"choice {number}" for number in range(20)]
    assert said(tokenizer, *(request(name, "slow") for name in choices), request("other", "quick")) == []
    assert [answer.id for answer in said(tokenizer, await heard.get())] == ["other"]
    gate.open.set()
    assert [answer.id for answer in said(tokenizer, await heard.get())] == choices
    assert len(tried) == 2
