"""Media in the tokenizer: the order in which they are decoded, and their places in a prompt."""

import os

import pytest
from msgspec.structs import replace

from greenroom.actors.runtime.album import Album
from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.media import MediaStore
from greenroom.actors.runtime.store import Store
from greenroom.actors.tokenizer import Tokenizer
from greenroom.actors.tokenizer.apart import Thwarted
from greenroom.actors.tokenizer.decoding import MAX_STORED_BYTES, AlbumDecoder, StoreDecoder
from greenroom.actors.tokenizer.foyer import MAX_DECODED_BYTES
from greenroom.actors.tokenizer.jobs import JobMaker
from greenroom.gateway.media.content import Said, turn_of
from greenroom.messages.backstage import Prepared
from greenroom.messages.config import Options
from greenroom.messages.media import Medium, Senses
from greenroom.messages.prompts import Call, Chat, Settings, media_of
from greenroom.messages.requests import Cancel, Encoded, Request
from greenroom.messages.structure import Tool, Toolset
from greenroom.models.generation import GenerationDefaults
from greenroom.models.processors.processor import MediaError
from greenroom.models.tokenizer import ChatError, TextEncoder
from greenroom.models.vocabulary import load_vocabulary
from tests.models.images.prompts import Prompts
from tests.toys import toy_plan
from tests.vision import TILE_TOKENS, noise, tiny_smolvlm

STRINGS_ONLY = "{% for m in messages %}{{ m['role'] + ': ' + m['content'] + '|' }}{% endfor %}"


def says(role, *parts, **fields):
    return replace(turn_of(role, [part if isinstance(part, Said) else Said(part) for part in parts]), **fields)


class Toys:
    """A decoder and a job maker. A digest says how its decoding goes."""

    def decode(self, medium, request_id):
        if medium.digest == "broken":
            raise MediaError("It is broken.")
        if medium.digest == "unlucky":
            raise Thwarted("There is no room.")
        return MAX_DECODED_BYTES if medium.digest == "huge" else 1

    def fetch(self, medium):
        return medium.digest

    def encode(self, request, media):
        return Encoded(f"{request.id}:{','.join(media)}", None)


@pytest.fixture
def core():
    plan = toy_plan()
    plan = replace(plan, model=replace(plan.model, senses=Senses(("image",), 1, 1, 1)))
    return Tokenizer(plan, Board(), Toys(), None, Toys())


def ask(core, name, *digests):
    core.handle(Request(name, Chat((says("user", *(Medium("image", digest) for digest in digests)),)), None))


def decoding(core):
    return {medium.digest: ticket for ticket, medium in core.state.foyer.decoding.items()}


def finish(core, digest):
    return [send.message for send in core.handle(Prepared("", decoding(core)[digest]))]


def test_a_file_is_decoded_once_for_all_who_want_it(core):
    for name, digests in {"choice 1": "aba", "choice 2": "aba", "other": "b"}.items():
        ask(core, name, *digests)
    core.restore(core.snapshot())
    assert [answer.id for answer in finish(core, "b")] == ["other:b"]
    assert [answer.id for answer in finish(core, "a")] == ["choice 1:a,b,a", "choice 2:a,b,a"]
    assert (core.state.tickets, core.queue_depth()) == (2, 0)


def test_a_request_with_many_files_leaves_room_and_takes_turns(core):
    for name, digests in {"many": "abcdef", "second": "x", "third": "y", "fourth": "z"}.items():
        ask(core, name, *digests)
    assert list(decoding(core)) == list("abxy")
    finish(core, "a")
    assert list(decoding(core)) == list("bxyz")


@pytest.mark.parametrize(("first", "cause"), [("broken", "File 1 of 5: It is broken."), ("huge", "decode to over")])
def test_the_other_files_of_a_refused_request_are_not_decoded(core, first, cause):
    ask(core, "r", first, *"abcd")
    assert finish(core, "a") == []
    (failed,) = finish(core, first)
    assert (failed.kind, failed.param) == ("invalid", "messages") and cause in failed.reason
    assert finish(core, "b") == [] and not decoding(core)


def test_nor_are_those_of_a_cancelled_one(core):
    ask(core, "r", *"abcd")
    core.handle(Cancel("r"))
    assert finish(core, "a") + finish(core, "b") == [] and not decoding(core)


def test_once_requests_hold_much_the_furthest_finishes_first(core):
    ask(core, "other", *"xyz")
    ask(core, "furthest", "huge", "a")
    finish(core, "huge"), finish(core, "x"), finish(core, "y")
    assert list(decoding(core)) == ["a"]
    finish(core, "a")
    assert list(decoding(core)) == ["z"]


def test_a_file_that_the_server_has_no_room_for_is_not_called_invalid(core):
    ask(core, "r", "unlucky")
    assert [(failed.kind, failed.reason) for failed in finish(core, "unlucky")] == [
        ("unavailable", "There is no room.")
    ]


def test_a_full_store_takes_no_new_file_and_a_replay_knows_whom_it_turned_away(tmp_path):
    store, album = Store(tmp_path), Album(Options("toy", record=str(tmp_path)), "model")
    for digest in ("old", "new"):
        (store.contents / digest).mkdir(parents=True)
    (store.contents / "old" / "arrays-model").write_bytes(b"arrays")
    (large := store.contents / "old" / "arrays-other").touch()
    os.truncate(large, MAX_STORED_BYTES)
    live, replayed = StoreDecoder(MediaStore(store, "model"), None, album), AlbumDecoder(album)
    for decoder in (live, replayed):
        assert decoder.decode(Medium("image", "old"), "first") == len(b"arrays")
        with pytest.raises(Thwarted, match="overloaded"):
            decoder.decode(Medium("image", "new"), "first")
    (store.contents / "new" / "arrays-model").write_bytes(b"later")
    assert [decoder.decode(Medium("image", "new"), "second") for decoder in (live, replayed)] == [5, 5]
    with pytest.raises(Thwarted):
        replayed.decode(Medium("image", "new"), "first")


class Maker:
    def __init__(self, folder):
        self.folder, self.plan = folder, toy_plan(context_tokens=2048, pages=4096)
        self.plan = replace(self.plan, folder=str(folder), model=replace(self.plan.model, vocab_size=1000))
        prepared = [Prompts(folder, folder).prepare(noise(64, 20, seed)) for seed in range(2)]  # Of 3 tiles each.
        self.prepared, self.images = {x.medium.digest: x for x in prepared}, [x.medium for x in prepared]

    def encode(self, *turns, template=None, toolset=Toolset(), **settings):  # noqa: B008
        chat, encoder = Chat(turns, toolset), TextEncoder(self.folder, template)
        jobs = JobMaker(self.plan, encoder, load_vocabulary(self.folder), GenerationDefaults())
        media = [self.prepared[medium.digest] for medium in media_of(chat)]
        return jobs.encode(Request("r", chat, Settings(spell_prompt=True, **settings)), media)


@pytest.fixture(scope="module")
def maker(tmp_path_factory):
    return Maker(tiny_smolvlm(tmp_path_factory.mktemp("smolvlm")))


def test_a_prompt_is_the_one_that_transformers_makes(maker):
    from transformers import AutoProcessor

    a, b = maker.images
    job = maker.encode(says("user", a, "One", "Two"), says("assistant", "So."), says("user", "And", b, a)).job
    parts = {x: {"type": "text", "text": x} for x in ("One", "Two", "So.", "And")}
    parts |= {name: {"type": "image", "image": noise(64, 20, seed)} for seed, name in enumerate("ab")}
    turns = ("user", "a One Two"), ("assistant", "So."), ("user", "And b a")
    messages = [{"role": role, "content": [parts[x] for x in names.split()]} for role, names in turns]
    processor = AutoProcessor.from_pretrained(maker.folder)
    (theirs,) = processor.apply_chat_template(
        messages, chat_template=processor.tokenizer.chat_template, tokenize=True, add_generation_prompt=True
    )
    assert list(job.prompt_ids) == list(theirs)
    assert [span.digest for span in job.spans] == [image.digest for image in (a, b, a) for _ in range(3)]


def test_a_placeholder_in_a_clients_text_stays_text(maker):
    toolset = Toolset((Tool("draw", "Adds an <image>."),))
    encoded = maker.encode(says("user", "<svg><image></svg>", maker.images[0]), toolset=toolset)
    assert "<svg><image></svg><fake" in encoded.spelling.text and "Adds an <image>." in encoded.spelling.text
    assert b"".join(encoded.spelling.pieces).decode() == encoded.spelling.text
    assert encoded.spelling.pieces.count(b"<image>") == sum(x.tokens for x in encoded.job.spans) == 3 * TILE_TOKENS


def test_a_template_that_takes_only_strings_gets_marks_among_the_words(maker):
    text = maker.encode(says("user", "Before", maker.images[0], "After"), template=STRINGS_ONLY).spelling.text
    assert text.startswith("user: Before\n<fake") and text.endswith("image>\nAfter|")
    with pytest.raises(ChatError, match="doesn't show each"):
        maker.encode(says("user", maker.images[0]), template="{{ messages[0]['role'] }}")


def test_images_move_with_the_messages_that_a_dialect_moves(maker):
    (a, b), template = maker.images, STRINGS_ONLY + '{# As Llama 3 has: ipython, "parameters", tool_calls. #}'
    called = says("assistant", calls=(Call("1", "f", "{}"), Call("2", "f", "{}")))
    job = maker.encode(called, says("tool", b, call_id="2"), says("tool", a, call_id="1"), template=template).job
    assert [span.digest for span in job.spans[::3]] == [a.digest, b.digest]


def test_truncation_leaves_out_a_piece_that_it_would_cut(maker):
    turn = says("user", maker.images[0], "Hi")
    whole = maker.encode(turn).job
    second = whole.spans[1]
    for cut, start, pieces in ((second.start, second.start, [1, 2]), (second.start + 1, second.end, [2])):
        job = maker.encode(turn, truncate_prompt_tokens=len(whole.prompt_ids) - cut).job
        assert job.prompt_ids == whole.prompt_ids[start:]
        assert [replace(x, start=x.start + start) for x in job.spans] == [whole.spans[piece] for piece in pieces]


def test_a_cache_breakpoint_counts_the_images_before_it(maker):
    a, b = maker.images
    turns = says("user", "Hi", Said(a, 60), Said("~", 70), Said(b, 80)), says("assistant", "^ so")
    encoded = maker.encode(*turns)
    tilde, caret = encoded.spelling.pieces.index(b"~"), encoded.spelling.pieces.index(b"^")
    assert [(mark.tokens, mark.ttl_s) for mark in encoded.job.marks] == [(tilde, 60), (tilde + 1, 70), (caret, 80)]
