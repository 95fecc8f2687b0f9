"""From the files in a prompt to their digests."""

import asyncio
import base64
import io
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager

from msgspec.structs import replace

from greenroom.actors.runtime.store import Store
from greenroom.messages.config import Options, Plan
from greenroom.messages.media import Medium
from greenroom.messages.prompts import Prompt, media_of, with_media


class Intake:
    def __init__(self, plan: Plan, options: Options, store: Store) -> None:
        self._store = store

    @asynccontextmanager
    async def stored(self, medium: Medium) -> AsyncIterator[Medium]:
        """The store keeps it until the block ends."""
        with ExitStack() as stack:
            files = {str(medium.kind): io.BytesIO(medium.data or base64.b64decode(medium.url.partition(",")[2]))}
            digest = medium.digest or await asyncio.to_thread(stack.enter_context, self._store.put(files))
            yield replace(medium, digest=digest, data=b"", url="")

    @asynccontextmanager
    async def prompts(self, prompts: Sequence[Prompt]) -> AsyncIterator[Sequence[Prompt]]:
        """The same, with every medium stored."""
        from contextlib import AsyncExitStack

        async with AsyncExitStack() as stack:
            yield [
                with_media(prompt, [await stack.enter_async_context(self.stored(x)) for x in media_of(prompt)])
                for prompt in prompts
            ]
