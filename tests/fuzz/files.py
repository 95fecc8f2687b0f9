"""Targets for what is read from a disk: journals, the KV cache's folder, and a batch's input and output."""

import json
import struct
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Raw

from greenroom.actors.runtime import replay
from greenroom.actors.runtime.disk_folder import home_in
from greenroom.actors.runtime.journal import MAGIC, Header, JournalError, Received, Sent, read_records
from greenroom.gateway.batch.results import Response, open_results
from greenroom.gateway.batch.source import open_source
from greenroom.gateway.cli.errors import CommandError
from greenroom.messages.cast import Actor, Roster
from greenroom.messages.config import Options
from greenroom.messages.control import Setup, Snapshot
from greenroom.messages.prompts import Chat, Settings, Turn
from greenroom.messages.requests import Cancel, Request
from greenroom.messages.wire import MESSAGE_VERSION, encode
from tests import disks
from tests.fuzz.chances import damaged, json_object, text
from tests.fuzz.traffic import DEEP_MSGPACK

_SNAPSHOT = Snapshot(1, Roster(), Raw(encode({"a": 1})))
_HEADER = Header(MESSAGE_VERSION, Setup(Actor.SCHEDULER, "", Options(), ""), disks.PLAN, _SNAPSHOT)
_PAGE_BYTES = 64
_LINE_BITS = [b"\n", b"\r", b"\\ud83d", b"\xef\xbb\xbf", b"\xff\xfe", b"[" * 2000, b"\\u0000", b'"', b"{}"]


@contextmanager
def _folder():
    with TemporaryDirectory(dir="/dev/shm") as name:  # A disk would spend most of the time in flushes.
        yield Path(name)


def journals(chance):
    """Damage is a JournalError or ends the journal early. So is a record that is wrong under a sound checksum."""
    request = Request("a", Chat((Turn("user"),), template_arguments=json_object(chance)), Settings())
    typed = [_HEADER, Received(1, [request]), Sent(2, [("executor", Cancel(text(chance)), 0)])]
    records = list(map(encode, typed))
    with _folder() as folder:
        (folder / "whole").write_bytes(_journal(records))
        assert list(map(encode, replay._typed_records(folder / "whole"))) == records
        (folder / "damaged").write_bytes(damaged(chance, _journal(records)))
        with suppress(JournalError):
            for at, record in enumerate(read_records(folder / "damaged")):
                assert record == records[at]
        at = chance.randrange(len(records))
        records[at] = damaged(chance, records[at], [DEEP_MSGPACK])
        (folder / "wrong").write_bytes(_journal(records))
        with suppress(JournalError):
            list(replay._typed_records(folder / "wrong"))


def _journal(records):
    return MAGIC + b"".join(struct.pack("<III", len(x), ~len(x) % (1 << 32), zlib.crc32(x)) + x for x in records)


def cache_folders(chance):
    """Whatever is damaged, nothing raises, a page reads as itself or as a miss, and new pages are taken again."""
    with _folder() as folder:
        store = disks.open_store(folder, 12, page_bytes=_PAGE_BYTES)
        disks.write(store, first := disks.path_of("a", 4), _PAGE_BYTES)
        if chance.random() < 0.8:
            _rot(chance, home_in(folder) / "ledger.sqlite")
        else:
            page = chance.choice(disks.page_files(folder))
            page.write_bytes(damaged(chance, page.read_bytes()))
        for _ in range(chance.randint(0, 3)):
            entries = chance.choice([first, disks.path_of("b", 2, keep_s=60)])
            match chance.randrange(3):
                case 0:
                    store.touch(entries)
                case 1:
                    store.discard([chance.choice(entries).key])
                case 2:
                    disks.write(store, entries, _PAGE_BYTES)
        for entry in first:
            disks.hit(store, entry, _PAGE_BYTES)
        for prompt in "cdee":  # A write that finds the damage is lost, and a damaged rank may keep an old page.
            disks.write(store, last := disks.path_of(prompt, 4), _PAGE_BYTES)
        assert disks.hit(store, last[0], _PAGE_BYTES)


def _rot(chance, path):
    """Most of a database is zeros that nothing reads."""
    data = bytearray(path.read_bytes())
    used = [at for at in range(0, len(data), 4) if any(data[at : at + 4])]
    for _ in range(chance.randint(1, 3)):
        data[chance.choice(used) + chance.randrange(4)] ^= chance.choice([1 << chance.randrange(8), 0xFF])
    path.write_bytes(data)


def batch_inputs(chance):
    """A file reads as it was written, however it was saved. Of one that is damaged, each line still gets its row."""
    documents = _requests(chance)
    lines = (json.dumps(document, ensure_ascii=chance.random() < 0.5) for document in documents)
    encoding = chance.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
    data = chance.choice(["\n", "\r\n", "\r", "\n \n"]).join(lines).encode(encoding)
    with _folder() as folder:
        (folder / "whole").write_bytes(data)
        with open_source(folder / "whole") as source:
            assert source.survey().lines == len(documents)
            assert [(x.custom_id, x.body) for x in source.lines()] == [(x["custom_id"], x["body"]) for x in documents]
        (path := folder / "damaged").write_bytes(damaged(chance, data, _LINE_BITS))
        with suppress(CommandError), open_source(path) as source:
            assert source.survey().lines == _run(path, folder / "out")
            assert _run(path, folder / "out") == 0


def batch_outputs(chance):
    """A run that is cut anywhere resumes to the same bytes. An output that is damaged is resumed, or left as it is."""
    with _folder() as folder:
        (path := folder / "in").write_text("\n".join(map(json.dumps, _requests(chance))))
        _run(path, folder / "whole")
        data = (folder / "whole").read_bytes()
        (folder / "cut").write_bytes(data[: chance.randint(0, len(data))])
        _run(path, folder / "cut")
        assert (folder / "cut").read_bytes() == data
        (folder / "damaged").write_bytes(data := damaged(chance, data, _LINE_BITS))
        try:
            _run(path, folder / "damaged")
        except CommandError:
            assert (folder / "damaged").read_bytes() == data
        else:
            assert _run(path, folder / "damaged") == 0


def _requests(chance):
    return [
        {"custom_id": f"{number}{text(chance)}", "url": "/v1/completions", "body": json_object(chance)}
        for number in range(chance.randint(1, 3))
    ]


def _run(path, out):
    """Answers each line that has no row yet with its own body, and counts them."""
    with open_source(path) as source, open_results(out, path, None) as results:
        lines = list(results.resume(source))
        for line in lines:
            results.add(line, Response(200, "id", line.body), None)
    return len(lines)


TARGETS = [journals, cache_folders, batch_inputs, batch_outputs]
