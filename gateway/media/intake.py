"""From the files and links in a prompt to their digests."""

import asyncio
import io
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from http import HTTPStatus

from msgspec.structs import replace

from greenroom.actors.runtime.store import Store
from greenroom.gateway.errors import ApiError
from greenroom.gateway.media.fetcher import Fetcher
from greenroom.gateway.media.inline import is_inline, read_inline
from greenroom.messages.config import Options
from greenroom.messages.media import Medium
from greenroom.messages.plan import Plan
from greenroom.messages.prompts import Chat, Prompt, media_of, media_refusal, with_media

MAX_MEDIA = 256
MAX_FILE_BYTES = 64 << 20
MAX_MEDIA_BYTES = 256 << 20  # Of one request's files together.

_MOST_DOWNLOADS = 16  # Each is in memory until it is stored.
_MOST_AT_ONCE = 4  # Of one request's files, so that it leaves room for others.
_THREADS = 4


class _Scales:
    """Weighs one request's files as they arrive."""

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}

    def check(self, number: int, size_bytes: int) -> None:
        self._sizes[number] = size_bytes
        if size_bytes > MAX_FILE_BYTES:
            raise ApiError(f"The file is over the limit of {MAX_FILE_BYTES} bytes.")
        if sum(self._sizes.copy().values()) > MAX_MEDIA_BYTES:  # Another thread may be adding to it.
            raise ApiError(f"The request's files together are over the limit of {MAX_MEDIA_BYTES} bytes.")


class Intake:
    def __init__(self, plan: Plan, options: Options, store: Store) -> None:
        self._senses = plan.model.senses
        self._store = store
        self._fetcher = Fetcher(options.allowed_media_domains)
        self._downloads = asyncio.Semaphore(_MOST_DOWNLOADS)
        self._threads = ThreadPoolExecutor(_THREADS, "intake")

    @asynccontextmanager
    async def stored(self, medium: Medium) -> AsyncIterator[Medium]:
        """The store keeps it until the block ends."""
        with ExitStack() as holds:
            [medium] = await self._take_all([medium], holds, "file")  # Or its bytes would stay in memory too.
            yield medium

    @asynccontextmanager
    async def prompts(self, prompts: Sequence[Prompt]) -> AsyncIterator[Sequence[Prompt]]:
        """The same, with every medium stored until the block ends."""
        if not (media := [medium for prompt in prompts for medium in media_of(prompt)]):
            yield prompts
            return
        with ExitStack() as holds:
            stored = iter(await self._take_all(media, holds, "messages" if isinstance(prompts[0], Chat) else "file"))
            yield [with_media(prompt, [next(stored) for _ in media_of(prompt)]) for prompt in prompts]

    async def _take_all(self, media: Sequence[Medium], holds: ExitStack, param: str) -> list[Medium]:
        if reason := media_refusal(media, self._senses):
            raise ApiError(reason, param)
        if len(media) > MAX_MEDIA:
            raise ApiError(f"A request may have {MAX_MEDIA} images and videos, and this one has {len(media)}.", param)
        stored, scales, todo = list(media), _Scales(), enumerate(media)

        async def work() -> None:
            for number, medium in todo:
                try:
                    digest = medium.digest or await self._take(medium, holds, partial(scales.check, number))
                except ApiError as error:
                    place = f"File {number + 1} of {len(media)}: " if len(media) > 1 else ""
                    raise ApiError(place + error.message, param, status=error.status) from None
                stored[number] = replace(medium, digest=digest, data=b"", url="")

        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in media[:_MOST_AT_ONCE]:
                    tasks.create_task(work())
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return stored

    async def _take(self, medium: Medium, holds: ExitStack, check_size: Callable[[int], None]) -> str:
        if not medium.url:
            return await self._put(medium, partial(io.BytesIO, medium.data), holds, check_size)
        if is_inline(medium.url):
            return await self._put(medium, partial(read_inline, medium.url), holds, check_size)
        async with self._downloads:
            file = await self._fetcher.fetch(medium.url, check_size)
            return await self._put(medium, lambda: file, holds, check_size)

    async def _put(
        self, medium: Medium, read: Callable[[], io.BytesIO], holds: ExitStack, check_size: Callable[[int], None]
    ) -> str:
        hold = ExitStack()

        def put() -> str:
            file = read()
            check_size(size_bytes := file.seek(0, io.SEEK_END))
            if not size_bytes:
                raise ApiError("The file is empty.")
            file.seek(0)
            with self._store.put({medium.kind: file}) as digest:
                hold.enter_context(self._store.hold(digest))  # This costs one descriptor, and the supervisor nothing.
            return digest

        putting = self._threads.submit(put)
        # A thread can't be cancelled, so one that its request has left lets go when it is done.
        holds.callback(putting.add_done_callback, lambda _: hold.close())
        try:
            return await asyncio.wrap_future(putting)
        except OSError as error:
            reason = f"The server has no room for the file just now: {error.strerror or error}."
            raise ApiError(reason, status=HTTPStatus.SERVICE_UNAVAILABLE) from error
