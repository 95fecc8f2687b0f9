"""Long requests: those that can't fit are hardly read, and those that may are tokenized while others go by."""

import asyncio
import threading
from functools import partial

import pytest

from greenroom.actors.runtime import backstage
from greenroom.actors.runtime.board import Board
from greenroom.actors.tokenizer import Tokenizer
from greenroom.actors.tokenizer.lengths import is_far_over
from greenroom.messages.cast import Suspect
from greenroom.messages.prompts import Text
from greenroom.messages.requests import Cancel, Encoded, Request
from greenroom.models.tokenizer import TextEncoder
from tests.servers import PATIENCE_S, ROOT, wait_until
from tests.toys import toy_plan

SIZES = {"short": 10, "long": 100_000, "huge": 1_000_000}


@pytest.fixture(scope="module")
def encode(real_model):
    return partial(TextEncoder(real_model).encode, add_special_tokens=False)


def test_a_text_that_cannot_fit_is_read_only_as_far_as_a_few_contexts(encode):
    text, read = (ROOT / "docs/architecture.md").read_text() * 100, []
    assert is_far_over(8192, text, lambda block: read.append(len(block)) or encode(block))
    assert sum(read) < 12 * 8192


@pytest.mark.parametrize("unit", [" " * 999 + "x", " internationalization", "=" * 500 + "\n", "<|endoftext|>"])
def test_a_text_of_long_tokens_that_just_fits_is_let_through(encode, unit):
    text, read = unit * (100_000 // len(unit)), []
    assert not is_far_over(len(encode(text)), text, lambda block: read.append(block) or encode(block))
    assert "".join(read) == text


class Stage:
    """The real core and threads. All but short requests take until `go` is set."""

    def __init__(self):
        self.core, self.go, self.begun = Tokenizer(toy_plan(), Board(), self, None), threading.Event(), []
        self.news = asyncio.Queue()
        self._running = asyncio.create_task(self.core.front(None, self.news.put_nowait).run())

    def encode(self, request, media):
        self.begun.append(request.id)
        assert request.id == "short" or self.go.wait(PATIENCE_S)
        return Encoded(request.id, None)

    def ask(self, name):
        return self.tell(Request(name, Text("a" * SIZES[name.split()[0]]), None))

    def tell(self, message):
        return [send.message.id for send in self.core.handle(message)]

    async def answers(self):
        """Until the lines are empty."""
        answered = []
        while self.core.queue_depth():
            answered += self.tell(await asyncio.wait_for(self.news.get(), PATIENCE_S))
        return answered

    def close(self):
        self.go.set()
        self._running.cancel()


@pytest.fixture
async def stage():
    yield (stage := Stage())
    stage.close()


async def test_a_request_waits_only_for_those_of_its_own_size_and_a_cancelled_one_is_never_read(stage):
    assert [stage.ask(name) for name in ("huge 1", "huge 2", "huge 3", "long", "short")] == [[], [], [], [], ["short"]]
    stage.tell(Cancel("huge 2"))
    assert stage.core.board.suspects == (Suspect("huge 1"), Suspect("long"))
    wait_until(lambda: len(stage.begun) == 3, "each line to begin")
    stage.go.set()
    answered = await stage.answers()
    assert sorted([*answered, "short"]) == sorted(stage.begun) == ["huge 1", "huge 3", "long", "short"]


async def test_a_replay_does_the_work_itself_from_a_snapshot(stage):
    stage.ask("long")
    stage.go.set()
    (replica := Tokenizer(toy_plan(), Board(), stage, None)).restore(stage.core.snapshot())
    news = await stage.news.get()
    assert replica.handle(news) == stage.core.handle(news) != []


async def test_work_that_never_ends_is_handed_to_the_core_where_it_counts_as_a_hang(stage, monkeypatch):
    monkeypatch.setattr(backstage, "_LINE_PATIENCE_S", 0)
    stage.ask("long")
    assert stage.core.suspects(await stage.news.get()) == (Suspect("long"),)


async def test_work_that_never_ends_is_still_blamed_and_waited_for_once_its_client_has_gone(stage, monkeypatch):
    """Or it would hold its line for good, unnoticed."""
    monkeypatch.setattr(backstage, "_LINE_PATIENCE_S", 0)
    stage.ask("long 1")
    wait_until(lambda: stage.begun, "the line to begin")
    stage.tell(Cancel("long 1"))
    stage.ask("long 2")
    assert stage.core.board.suspects == (Suspect("long 1"),)
    news = await asyncio.wait_for(stage.news.get(), PATIENCE_S)
    assert stage.core.suspects(news) == (Suspect("long 1"),)
    threading.Timer(0.05, stage.go.set).start()
    assert stage.tell(news) == [] and stage.go.is_set()


async def test_a_request_that_is_sent_again_is_answered_once(stage):
    stage.ask("long")
    stage.ask("long")
    stage.go.set()
    assert await stage.answers() == ["long"]
