"""Clients that idle, trickle, stall or send too much, against the real HTTP server with no model behind it."""

import asyncio
import gzip
import json
import socket
import ssl
from contextlib import ExitStack, asynccontextmanager, nullcontext, suppress
from unittest.mock import Mock

import aiohttp
import pytest
import uvloop
from aiohttp import WSCloseCode, web

from greenroom.gateway.admission import Admission
from greenroom.gateway.exchange import Exchange
from greenroom.gateway.http import server as server_module
from greenroom.gateway.http.access import Access
from greenroom.gateway.http.bodies import MAX_BODY_BYTES, json_response, read_json
from greenroom.gateway.http.door import Door
from greenroom.gateway.http.route import Route
from greenroom.gateway.http.server import HttpServer
from greenroom.gateway.http.upload import MIN_BYTES_A_SECOND
from greenroom.gateway.metrics import Meter
from greenroom.gateway.responses import inbox
from greenroom.gateway.responses.connection import Connection
from greenroom.gateway.speech.multipart import read_upload
from greenroom.gateway.speech.routes import SpeechRoutes
from greenroom.messages.config import Options
from tests.media_hosts import write_certificate
from tests.servers import PATIENCE_S
from tests.toys import toy_plan

MIB = 1 << 20
IMPATIENT = {"client_timeout": 0.5}
MULTIPART = "Content-Type: multipart/form-data; boundary=b\r\n"
FORM_START = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n'


class Site:
    """`/json` and `/form` hold a body for as long as `busy` is locked. `/stream` is endless, and other GETs long."""

    def __init__(self, server, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.busy, self.holding, self.dropped = asyncio.Lock(), asyncio.Semaphore(0), asyncio.Event()
        self.server, self.writers, self.tls = server, [], None

        async def connect(request):
            return await Connection(None, request).serve(server.closing)

        posts = {"/json": self._holder(read_json), "/form": self._holder(read_upload)}
        gets = {"/reply": self._reply, "/event": self._event, "/stream": self._stream, "/socket": connect}
        server.add([Route("POST", path, handler, "") for path, handler in posts.items()])
        server.add([Route("GET", path, handler, "") for path, handler in gets.items()])
        self.running = asyncio.create_task(server.run())

    async def send(self, data=b""):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port, ssl=self.tls)
        self.writers.append(writer)
        writer.write(data)
        return reader, writer

    async def status(self, data):
        return await status_of((await self.send(data))[0])

    def _holder(self, read):
        async def hold(request):
            await read(request)
            self.holding.release()
            async with self.busy:
                return json_response({})

        return hold

    async def _reply(self, request):
        return web.Response(body=bytes(20 * MIB))

    async def _event(self, request):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(bytes(20 * MIB))
        return response

    async def _stream(self, request):
        response = web.StreamResponse()
        await response.prepare(request)
        try:
            while True:
                await response.write(bytes(1 << 17))
                await asyncio.sleep(0)
        finally:
            self.dropped.set()


@asynccontextmanager
async def serving(routes=(), **flags):
    options, listener = Options(**flags), socket.create_server(("127.0.0.1", 0))
    access, port = Access(options), listener.getsockname()[1]
    server = HttpServer(listener.detach(), Mock(), access, Admission(options, access.tenants), options)
    server.add(routes)
    site = Site(server, port)
    try:
        async with asyncio.timeout(PATIENCE_S):
            yield site
    finally:
        for writer in site.writers:
            writer.transport.abort()
        server.drain(0)
        await site.running


def head(path, size_bytes=None, headers=""):
    start = f"GET {path} HTTP/1.1\r\n" if size_bytes is None else f"POST {path} HTTP/1.1\r\n"
    return f"{start}Host: x\r\nContent-Length: {size_bytes or 0}\r\n{headers}\r\n".encode()


def post(size_bytes, headers=""):
    return head("/json", size_bytes, headers) + b"{}".ljust(size_bytes)


async def status_of(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


async def trickle(writer, until):
    """Returns the result of `until`, which a byte every few milliseconds must not put off."""
    waiting = asyncio.ensure_future(until)
    while not waiting.done():
        writer.write(b"x")
        await asyncio.sleep(0.02)
    return await waiting


async def closed(reader):
    with suppress(ConnectionError):
        await reader.read()


@pytest.mark.parametrize("sent", [b"", post(2)], ids=["nothing", "one request"])
async def test_an_idle_connection_is_closed(sent):
    async with serving(**IMPATIENT) as site:
        reader, _ = await site.send(sent)
        assert (await reader.read()).startswith(b"HTTP/1.1 200" if sent else b"")


def test_a_crowd_of_connections_is_accepted_in_a_few_passes_of_the_loop():
    async def accepted_of(count):
        listener, clients = socket.create_server(("127.0.0.1", 0), backlog=count), []
        with ExitStack() as stack:
            for _ in range(count):
                stack.enter_context(socket.create_connection(listener.getsockname()))
            door = Door(listener.detach(), lambda: Mock(asyncio.Protocol, connection_made=clients.append), None)
            for _ in range(10):
                await asyncio.sleep(0)
            door.close()
        for transport in clients:
            transport.close()
        return len(clients)

    assert uvloop.run(accepted_of(100)) == 100


async def test_a_trickle_of_headers_is_cut_off():
    async with serving(**IMPATIENT) as site:
        reader, writer = await site.send(b"POST /json HTTP/1.1\r\nX-Padding: ")
        await trickle(writer, closed(reader))
        assert site.holding.locked()


@pytest.mark.parametrize("start", [head("/json", 9 * MIB), head("/form", 9 * MIB, MULTIPART) + FORM_START])
async def test_a_trickle_of_a_body_gets_a_408_however_fast_it_began(start):
    async with serving(**IMPATIENT) as site:
        reader, writer = await site.send(start + b" " * (8 * MIB))
        assert await trickle(writer, status_of(reader)) == 408


async def test_neither_a_body_that_keeps_coming_nor_a_wait_for_the_answer_has_a_deadline():
    async with serving(client_timeout=1) as site, site.busy:
        waiting, _ = await site.send(post(2))
        sending, writer = await site.send(head("/json", 2 + 30 * MIN_BYTES_A_SECOND) + b"{}")
        for _ in range(30):
            writer.write(b" " * MIN_BYTES_A_SECOND)
            await asyncio.sleep(0.05)
        site.busy.release()
        assert [await status_of(reader) for reader in (waiting, sending)] == [200, 200]
        await site.busy.acquire()


async def test_a_reader_that_stalls_is_dropped():
    async with serving(**IMPATIENT) as site:
        await site.send(head("/stream"))
        await site.dropped.wait()


async def test_a_body_that_is_said_to_be_too_large_is_refused_unread():
    async with serving() as site:
        assert await site.status(head("/json", MAX_BODY_BYTES + 1)) == 413


async def test_a_body_counts_at_its_size_once_decompressed():
    packed = gzip.compress(b"{}".ljust(2 * MIB))
    async with serving(max_buffered_bytes=MIB) as site:
        assert await site.status(head("/json", len(packed), "Content-Encoding: gzip\r\n") + packed) == 413


async def test_open_requests_share_a_bound_which_small_ones_and_other_keys_get_past():
    mine, theirs = (f"X-Api-Key: {key}\r\n" for key in "ab")
    async with serving(max_buffered_bytes=MIB, api_key=("a", "b")) as site:
        async with site.busy:
            readers = []
            for request in post(MIB, mine), post(1000, mine), post(MIB // 2, theirs):
                readers.append((await site.send(request))[0])
                await site.holding.acquire()
            assert await site.status(head("/json", MIB // 2, mine)) == 503
            assert await site.status(head("/form", MIB, mine + MULTIPART) + FORM_START + bytes(MIB // 2)) == 503
        assert [await status_of(reader) for reader in readers] == [200] * 3
        assert await site.status(post(MIB, mine)) == 200


async def test_a_request_that_is_abandoned_gives_its_bytes_back():
    async with serving(max_buffered_bytes=MIB) as site:
        async with site.busy:
            _, writer = await site.send(post(MIB))
            await site.holding.acquire()
            writer.close()
            while await site.status(head("/json", MIB) + b"[]".ljust(MIB)) == 503:
                pass
        assert await site.status(post(MIB)) == 200


async def test_replies_that_are_unread_turn_new_requests_away():
    async with serving(max_buffered_bytes=MIB) as site:
        reader, _ = await site.send(head("/reply"))
        assert (await status_of(reader), await site.status(post(2))) == (200, 503)
        await reader.readexactly(20 * MIB)
        assert await site.status(post(2)) == 200


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("path", ["/reply", "/event"])
def test_a_gateway_that_is_swapped_waits_for_a_slow_reader(path, secure, tmp_path, monkeypatch):
    """TLS takes a write of any size without a pause, and doesn't show what the socket below it has yet to send."""
    monkeypatch.setattr(server_module, "_LINGER_S", 0)
    monkeypatch.setattr(server_module, "_LAST_WORDS_S", 0.01)
    write_certificate(pem := tmp_path / "both.pem")

    async def read_late():
        async with serving(ssl_certfile=str(pem) if secure else None) as site:
            site.tls = ssl.create_default_context(cafile=pem) if secure else None
            reader, _ = await site.send(head(path))
            assert await status_of(reader) == 200
            site.server.drain(None)
            assert not (await asyncio.wait([site.running], timeout=0.3))[0]
            assert (await reader.readexactly(20 * MIB)).count(0) > 20 * MIB - 16  # But for a chunk's size.

    uvloop.run(read_late())


async def test_audio_that_the_queue_has_no_room_for_is_not_stored():
    admission = Admission(Options(max_num_queued_reqs=1), 0)
    admission.enter("", 1)
    desk = Mock(exchange=Exchange(toy_plan(), Mock(), admission, Meter(), ""))
    form = FORM_START + b"audio\r\n--b--\r\n"
    async with serving(SpeechRoutes(Mock(desk=lambda *_: nullcontext(desk))).routes()) as site:
        assert await site.status(head("/v1/audio/transcriptions", len(form), MULTIPART) + form) == 503
    desk.intake.stored.assert_not_called()


async def last_words(connection):
    return (await connection.receive_json())["status"], (await connection.receive()).data


async def test_a_websockets_message_shares_the_bound_on_bodies():
    message = json.dumps({"type": "nothing"}).ljust(MIB // 2)
    async with (
        serving(max_buffered_bytes=MIB) as site,
        aiohttp.ClientSession() as http,
        http.ws_connect(f"{site.url}/socket") as connection,
    ):
        for _ in range(4):
            await connection.send_str(message)
            assert (await connection.receive_json())["status"] == 400
        async with site.busy:
            await site.send(post(MIB))
            await site.holding.acquire()
            await connection.send_str(message)
            assert await last_words(connection) == (503, WSCloseCode.TRY_AGAIN_LATER)


async def test_a_websocket_may_idle_but_not_trickle_a_message():
    upgrade = "Upgrade: websocket\r\nConnection: upgrade\r\nSec-WebSocket-Version: 13\r\n"
    async with serving(**IMPATIENT) as site:
        reader, writer = await site.send(head("/socket", None, f"{upgrade}Sec-WebSocket-Key: {'A' * 22}==\r\n"))
        assert await status_of(reader) == 101
        await asyncio.sleep(2 * IMPATIENT["client_timeout"])
        writer.write(b"\x81\xff" + (9 * MIB).to_bytes(8) + bytes(4 + MIB))  # A text frame, with a mask of zeros.
        assert b'"status":408' in await trickle(writer, reader.readuntil(b"came too slowly"))


async def test_a_websocket_that_is_silent_for_long_is_closed(monkeypatch):
    monkeypatch.setattr(inbox, "MAX_SILENCE_S", 0.05)
    async with serving() as site, aiohttp.ClientSession() as http, http.ws_connect(f"{site.url}/socket") as connection:
        assert await last_words(connection) == (408, WSCloseCode.POLICY_VIOLATION)
