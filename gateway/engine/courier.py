"""The thread that carries an Engine's requests to its gateway, and carries them again if that is replaced.

All I/O is here, so a caller that is interrupted can't leave half a message on the socket.
"""

import asyncio
import itertools
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from http import HTTPStatus

from msgspec.structs import replace

from greenroom.gateway.engine.errors import EngineError
from greenroom.gateway.engine.escorts import Escorts
from greenroom.gateway.engine.frames import REHEARSAL, News, Relayed, read_frames, write_frame
from greenroom.gateway.errors import ApiError
from greenroom.gateway.media.intake import Intake
from greenroom.messages.prompts import Prompt, media_of
from greenroom.messages.requests import Cancel, Delta, Encoded, Failed, Request

Post = list[tuple[int, News]] | EngineError  # Each message comes with its request's place in the call.

_FRAME_REQUESTS = 64  # The first of a long batch start while the rest are being tokenized.
_MOST_FRUITLESS_CONNECTIONS = 20


@dataclass(eq=False)
class _Errand:
    request: Request
    place: int
    deliver: Callable[[Post], None]
    rehearsal: bool = False
    sent_as: str = ""
    tokens_seen: int = 0


class Courier:
    def __init__(self, socket_path: str, most_open: int, intake: Intake) -> None:
        self._socket_path = socket_path
        self._most_open = most_open
        self._waiting: OrderedDict[_Errand, None] = OrderedDict()
        self._open: dict[str, _Errand] = {}
        self._escorts = Escorts[_Errand](intake)
        self._numbers = itertools.count()
        self._writer: asyncio.StreamWriter | None = None
        self._fruitless_connections = 0
        self._problem: str | None = None  # Why nothing more can be asked.
        self._loop = asyncio.new_event_loop()
        self._loop_open = threading.RLock()  # Held while a job is handed to the loop, so that none is left undone.
        self._thread = threading.Thread(target=self._work, name="greenroom", daemon=True)
        self._thread.start()

    @contextmanager
    def ask(self, requests: Sequence[Request], deliver: Callable[[Post], None]) -> Iterator[None]:
        """`deliver` is called from the courier's thread. Leaving the block cancels whatever is unfinished."""
        errands = [_Errand(request, place, deliver) for place, request in enumerate(requests)]
        # A bad prompt far down a long batch must fail the call now, and not when hours of answers would go with it.
        late = [errand for errand in errands[self._most_open :] if not errand.request.choice]
        errands[:0] = [_Errand(errand.request, errand.place, deliver, rehearsal=True) for errand in late]
        try:
            with self._loop_open:
                if self._problem:
                    raise EngineError(self._problem)
                self._loop.call_soon_threadsafe(self._add, errands)
            yield
        finally:
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._drop, errands)

    def expect_the_end(self) -> None:
        """The server is about to be closed, and the thread ends with it."""
        self._problem = "The engine is closed."

    def join(self) -> None:
        if threading.current_thread() is not self._thread:  # The garbage collector may close an engine from there.
            self._thread.join()

    def _work(self) -> None:
        with closing(self._loop):
            try:
                self._loop.run_until_complete(self._carry())
            finally:
                with self._loop_open:
                    self._problem = self._problem or "The engine has stopped: its supervisor has gone."
                self._loop.run_until_complete(asyncio.sleep(0))
                self._fail_all(self._problem)
                self._loop.run_until_complete(self._escorts.gone())

    async def _carry(self) -> None:
        while not self._problem:
            try:
                reader, self._writer = await asyncio.open_unix_connection(self._socket_path)
            except OSError:
                return
            self._send_waiting()
            async for messages in read_frames(reader):
                self._take(messages)
            self._writer.close()
            self._fruitless_connections += bool(self._open)
            while self._open:
                self._waiting[errand := self._open.popitem()[1]] = None
                self._waiting.move_to_end(errand, last=False)
            if self._fruitless_connections >= _MOST_FRUITLESS_CONNECTIONS:
                self._fail_all("The gateway keeps crashing.")

    def _add(self, errands: list[_Errand]) -> None:
        for _, group in itertools.groupby(errands, lambda errand: (id(errand.request.prompt), errand.rehearsal)):
            choices = list(group)
            if media_of(prompt := choices[0].request.prompt):
                self._escorts.start(prompt, choices, partial(self._add_stored, choices))
            else:
                self._waiting |= dict.fromkeys(choices)
        self._send_waiting()

    def _add_stored(self, choices: list[_Errand], stored: Prompt | Exception) -> None:
        if isinstance(stored, Exception):
            choices[0].deliver([(choices[0].place, _failure(stored))])
            return
        for errand in choices:
            errand.request = replace(errand.request, prompt=stored)
            self._waiting[errand] = None
        self._send_waiting()

    def _drop(self, errands: list[_Errand]) -> None:
        for errand in errands:
            self._waiting.pop(errand, None)
            self._escorts.dismiss(errand)
        self._send([Cancel(errand.sent_as) for errand in errands if self._open.pop(errand.sent_as, None)])
        self._send_waiting()

    def _send_waiting(self) -> None:
        while self._writer and not self._writer.is_closing():
            count = min(len(self._waiting), self._most_open - len(self._open), _FRAME_REQUESTS)
            if not count:
                return
            errands = [self._waiting.popitem(last=False)[0] for _ in range(count)]
            for errand in errands:  # A new id each time, since the cast may still hold the last gateway's.
                errand.sent_as = f"{REHEARSAL if errand.rehearsal else 'engine-'}{next(self._numbers)}"
                self._open[errand.sent_as] = errand
            self._send([replace(errand.request, id=errand.sent_as) for errand in errands])

    def _send(self, messages: Sequence[Relayed]) -> None:
        if self._writer:
            write_frame(self._writer, messages)

    def _take(self, messages: list[Relayed]) -> None:
        posts = defaultdict(list)
        for message in messages:
            if not (isinstance(message, News) and (errand := self._open.get(message.id))):
                continue
            if isinstance(message, Delta):
                if message.index < errand.tokens_seen:  # A new gateway gives the same answer from its start.
                    continue
                errand.tokens_seen += 1
                self._fruitless_connections = 0
            posts[errand.deliver].append((errand.place, message))
            if _is_last(message):
                self._escorts.dismiss(self._open.pop(message.id))
        for deliver, post in posts.items():
            deliver(post)
        self._send_waiting()

    def _fail_all(self, reason: str) -> None:
        errands = [*self._open.values(), *self._waiting, *self._escorts.charges()]
        for deliver in {errand.deliver for errand in errands}:
            deliver(EngineError(reason))
        for errand in errands:
            self._escorts.dismiss(errand)
        self._open.clear()
        self._waiting.clear()
        self._fruitless_connections = 0


def _failure(error: Exception) -> Failed:
    if isinstance(error, ApiError) and error.status == HTTPStatus.BAD_REQUEST:
        return Failed("", "invalid", error.message, error.param)
    return Failed("", "internal", f"Storing the prompt's media failed: {error}")


def _is_last(message: News) -> bool:
    if isinstance(message, Encoded):
        return message.job is None
    return not isinstance(message, Delta) or message.finish_reason is not None
