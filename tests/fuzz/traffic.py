"""Targets for what comes over a connection: event ids, JSON bodies, data URLs, forms and a session's packets."""

import asyncio
import base64
import json
import re
import warnings
from contextlib import suppress
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

from aiohttp import MultipartReader, StreamReader
from multidict import CIMultiDict

from greenroom.gateway.errors import ApiError
from greenroom.gateway.fleet import line, sockets
from greenroom.gateway.fleet.line import Line
from greenroom.gateway.http.bodies import parse_json
from greenroom.gateway.http.events import EventStream
from greenroom.gateway.http.resume import Ticket
from greenroom.gateway.media import inline
from greenroom.gateway.speech.form import FIELDS, Form
from greenroom.gateway.speech.multipart import Parts, _read_form
from greenroom.messages.prompts import Chat, Settings, Turn
from greenroom.messages.requests import Cancel, Failed, Request
from greenroom.messages.sessions import Accept, Dial, Frame, Hangup, Letter, Portion, Rebuff
from greenroom.messages.wire import encode
from tests.fuzz.chances import damaged, json_object, pieces, some, text

DEEP_MSGPACK = b"\x91" * 2000

_JSON_BITS = [b"\\ud83d", b"\\udc00", b"1e999", b"NaN", b"9" * 30, b"9" * 5000, b"[" * 2000, b"\xef\xbb\xbf", b'"']
_FORM_BITS = [b"\r\n", b"--cut", b"--cut--", b'"', b";", b"*=utf-8''%ff", b"[]", b"_charset_", b"x" * 9000]
_FORM_BITS += [
    b"\r\nContent-Type: multipart/mixed; boundary=in",
    b"\r\nContent-Length: 1",
    b"\r\nContent-Encoding: gzip",
]
_FIELD_NAMES = [name for name in Form.__struct_fields__ if name not in {*FIELDS.hidden, "file"}]
_FIELD_VALUES = ["1", "0.5", "true", "json", "segment", "en", "nan", "1e999", "9" * 30]


def event_ids(chance):
    """From any event's id, a stream goes on with just what is missing. A damaged id is refused, or is read as it is."""
    seed, lanes = chance.choice([None, 0, -(1 << 63), (1 << 63) - 1]), chance.randint(1, 3)
    first, again = (Ticket.issue(b"body", seed, "fp_0-a") for _ in range(2))
    made = [(lane, number) for lane in range(lanes) for number in range(chance.randint(1, 4))]
    sent = _stream(chance, first, lanes, made)
    event_id, _ = sent[cut := chance.randrange(len(sent))]
    resumed = again.resumed(event_id, lanes)
    assert resumed.id_prefix == first.id_prefix
    assert sorted(data for _, data in sent[: cut + 1] + _stream(chance, resumed, lanes, made)) == made
    spoiled = damaged(chance, event_id.encode(), [b".", b"-", b"0", b"9" * 19, "٣".encode(), b"\n"])
    try:
        taken = again.resumed(spoiled.decode(errors="surrogateescape"), lanes)
    except ApiError as error:
        assert error.status in (400, 409)
    else:
        assert (taken.digest, taken.fingerprint, len(taken.seen)) == (first.digest, first.fingerprint, lanes)
        assert -(1 << 63) <= taken.seed < 1 << 63


def _stream(chance, ticket, lanes, made):
    """Each event's id and data. The lanes interleave anew each time."""
    events, order, left = EventStream(ticket, lanes), [lane for lane, _ in made], list(made)
    chance.shuffle(order)
    for lane in order:
        left.remove(event := next(event for event in left if event[0] == lane))
        events.add(lane, event)
    found = re.findall(r"id: (.*)\ndata: (.*)\n\n", b"".join(events._unsent).decode())
    return [(event_id, tuple(json.loads(data))) for event_id, data in found]


def json_bodies(chance):
    """A body is refused, or can be sent to any actor and means what it means to Python's own parser."""
    document = json_object(chance)
    data = json.dumps(document, ensure_ascii=chance.random() < 0.5).encode()
    assert parse_json(data) == document
    with suppress(ApiError):
        document = parse_json(data := damaged(chance, data, _JSON_BITS))
        encode(document)
        assert document == json.loads(data) or "\ufffd" in json.dumps(document, ensure_ascii=False)


def data_urls(chance):
    file = chance.randbytes(chance.randint(0, 20))
    spelled = chance.choice([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes])(file).decode()
    url = "data:image/png;base64," + chance.choice([spelled, spelled.rstrip("=\n")])
    with patch.object(inline, "_BLOCK_CHARACTERS", chance.randint(1, 9)):
        assert inline.read_inline(url).getvalue() == file
        with suppress(ApiError):
            inline.read_inline(damaged(chance, url.encode(), [b"=", b","]).decode(errors="replace"))


def forms(chance):
    """A form reads as it was written, however it arrives. One that is damaged is refused, or reads as some form."""
    names = some(chance, _FIELD_NAMES, 3)
    fields = {name: chance.choice([*_FIELD_VALUES, f"x{text(chance)}"]) for name in names}
    file = b"x".join([b"", *some(chance, [b"\r\n", b"\r\n--cu", b"--cut", b"\0\xff"], 5), b""])
    parts = [(name, value.encode()) for name, value in fields.items()]
    parts.insert(chance.randint(0, len(parts)), ('file"; filename="a;b;c.wav', file))
    head = b'--cut\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    data = b"".join(head % (name.encode(), value) for name, value in parts) + b"--cut--\r\n"
    assert _upload(pieces(chance, data)) == Parts(file, fields)
    with suppress(ApiError):
        encode(Form.read(fields, "transcribe").settings())
    with suppress(ApiError):
        encode(Form.read(_upload(pieces(chance, damaged(chance, data, _FORM_BITS))).fields, "transcribe").settings())


@cache
def _loop():
    return asyncio.new_event_loop()


def _upload(chunks):
    connection = SimpleNamespace(
        connected=True, _reading_paused=False, pause_reading=lambda: None, resume_reading=lambda **_: None
    )
    unlimited = SimpleNamespace(add=lambda size_bytes: None)
    content = StreamReader(connection, 1 << 16, loop=_loop())

    async def multipart():
        return MultipartReader(CIMultiDict({"Content-Type": "multipart/form-data; boundary=cut"}), content)

    async def arrive():
        reading = asyncio.create_task(_read_form(SimpleNamespace(multipart=multipart), unlimited))
        for chunk in chunks:
            content.feed_data(chunk)
            await asyncio.sleep(0)
        content.feed_eof()
        return await reading

    with warnings.catch_warnings(action="ignore"):  # As the server does.
        return _loop().run_until_complete(arrive())


def lossy_sessions(chance):
    """Letters arrive once and in order, whichever frames are lost, repeated or overtaken."""
    wires, posted, arrived = ([], []), ([], []), ([], [])
    ends = [Line(1, wires[1 - side].append) for side in (0, 1)]

    def deliver(side, frame):
        arrived[1 - side].extend(ends[side].take(sockets._decode(encode(frame))))

    with patch.object(line, "FRAME_BYTES", 16), patch.object(line, "_WINDOW_BYTES", 4 * line._LEAST_COST_BYTES):
        for _ in range(chance.randint(1, 40)):
            side, move = chance.randrange(2), chance.randrange(8)
            if move == 0:
                posted[side].append(letter := _letter(chance))
                ends[side].post([letter])
            elif move == 1:
                ends[side].beat()
            elif wire := wires[side]:
                frame = wire.pop(chance.choice([0, chance.randrange(len(wire))]))
                for _ in range(chance.choice([1, 1, 0, 2])):
                    deliver(side, frame)
        for _ in range(1000):
            if arrived == posted and all(end.settled for end in ends):
                return
            for side in (0, 1):
                ends[side].beat()
                while wires[1 - side]:
                    deliver(1 - side, wires[1 - side].pop(0))
    raise AssertionError(f"{arrived} arrived of {posted}")


def damaged_packets(chance):
    """A packet that can't be read is dropped, and letters that can't be read end their session."""
    bits = [DEEP_MSGPACK, b"\xdd\xff\xff\xff\xff", b"\xd6\xff", b"\xc7\x01\x01", b"\xcf" + b"\xff" * 8]
    packet = chance.choice([Dial(1, 1), Rebuff(1, "no"), Accept(1, 2), Hangup(2), Frame(1, 1, 0, b"x")])
    assert sockets._decode(encode(packet)) == packet
    sockets._decode(damaged(chance, encode(packet), bits))
    end = Line(1, lambda packet: None)
    letters = end.take(Frame(1, 1, 0, damaged(chance, encode([_letter(chance)]), bits)))
    assert not (letters and end.fault)
    encode(letters)


def _letter(chance):
    chat = Chat((Turn("user", (text(chance),)),), template_arguments=json_object(chance))
    messages = [Cancel(text(chance)), Failed("a", "invalid", text(chance)), Portion("d", "n", chance.randbytes(40))]
    return Letter(chance.choice([*messages, Request("a", chat, Settings())]), stay=chance.randrange(9))


TARGETS = [event_ids, json_bodies, data_urls, forms, lossy_sessions, damaged_packets]
