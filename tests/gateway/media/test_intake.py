import asyncio
import base64
import json
import random
from contextlib import contextmanager, nullcontext
from threading import Event
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from greenroom.actors.runtime.store import digest_of
from greenroom.gateway.engine.escorts import Escorts
from greenroom.gateway.errors import ApiError
from greenroom.gateway.http.bodies import MAX_TEXT_BYTES, parse_json
from greenroom.gateway.media import intake
from greenroom.gateway.media.inline import read_inline
from greenroom.messages.config import Options
from greenroom.messages.media import Medium, Senses
from greenroom.messages.prompts import Chat, Turn, media_of
from tests.servers import wait_until
from tests.toys import toy_plan


class GatedStore:
    def __init__(self):
        self.entered, self.open, self.held, self.released = Event(), Event(), [], []

    @contextmanager
    def put(self, files):
        self.entered.set()
        self.open.wait()
        yield digest_of(files)

    @contextmanager
    def hold(self, digest):
        self.held.append(digest)
        yield
        self.released.append(digest)


async def take(store, *files):
    plan = toy_plan()
    plan = replace(plan, model=replace(plan.model, senses=Senses(("image",), 1, 1, 1)))
    chat = Chat((Turn("user", media=tuple(Medium("image", data=data) for data in files)),))
    async with intake.Intake(plan, Options("toy"), store).prompts([chat]) as (stored,):
        assert not store.released
        return media_of(stored)


def test_base64_is_read_however_a_client_spells_it():
    data = random.Random(0).randbytes(1_000_001)
    plain = base64.b64encode(data)
    for text in (plain, plain.rstrip(b"="), base64.encodebytes(data), base64.urlsafe_b64encode(data)):
        assert read_inline("DATA:image/png;charset=utf-8;base64," + text.decode()).getvalue() == data
    for url in ("data:;base64,AAAAA", "data:;base64,AA*A", "data:;base64,AAAé", "data:image/png,AAAA"):
        with pytest.raises(ApiError, match="base64"):
            read_inline(url)


def test_a_body_may_be_long_for_its_files_and_for_nothing_else():
    half = "A" * (MAX_TEXT_BYTES // 2)
    files = {"url": f"data:image/png;base64,{half}", "source": {"data": half}, "text": half}
    assert parse_json(json.dumps(files).encode()) == files
    for rest, cause in (({"more": half}, "not counting"), ({"more": [[]] * 500_000}, "brackets")):
        with pytest.raises(ApiError, match=cause):
            parse_json(json.dumps(files | rest).encode())


async def test_a_request_that_is_cancelled_while_its_file_is_copied_leaves_no_hold():
    task = asyncio.create_task(take(store := GatedStore(), b"file"))
    await asyncio.to_thread(store.entered.wait)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    store.open.set()
    assert await asyncio.to_thread(wait_until, lambda: store.released) == store.held


async def test_files_keep_their_order_and_are_weighed_alone_and_together(monkeypatch):
    monkeypatch.setattr(intake, "MAX_FILE_BYTES", 4)
    monkeypatch.setattr(intake, "MAX_MEDIA_BYTES", 10)
    (store := GatedStore()).open.set()
    digests = [medium.digest for medium in await take(store, *(bytes([byte]) for byte in b"abcdefba"))]
    assert [digests.index(digest) for digest in digests] == [0, 1, 2, 3, 4, 5, 1, 0]
    for files, cause in (([b"a", b"large"], "File 2 of 2: .* 4 bytes"), ([b"four"] * 3, "together .* 10 bytes")):
        with pytest.raises(ApiError, match=cause):
            await take(store, *files)
    await asyncio.to_thread(wait_until, lambda: sorted(store.held) == sorted(store.released))


@pytest.mark.parametrize(("kind", "at_once"), [("image", 256), ("video", 32)])
async def test_an_engine_stores_only_so_many_of_a_long_calls_media_at_once(kind, at_once):
    escorts, stored = Escorts(SimpleNamespace(prompts=nullcontext)), []
    for number in range(300):
        escorts.start(Chat((Turn("user", media=(Medium(kind),)),)), [number], stored.append)
    await asyncio.sleep(0)
    assert len(stored) == at_once
    for number in range(300):
        escorts.dismiss(number)
    await escorts.gone()
