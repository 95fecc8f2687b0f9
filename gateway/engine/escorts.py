"""Keeping a prompt's media in the store from just before it is sent until its last choice has ended.

The Engine holds them and not its gateway, so that a request that is sent again finds the same files.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from typing import Generic, TypeVar

from greenroom.gateway.media.intake import MAX_MEDIA, Intake
from greenroom.messages.prompts import Prompt, media_of

Charge = TypeVar("Charge")

_VIDEO_IMAGES = 8  # What a video counts for, so that a long call never fills the store with decoded frames.


class Escorts(Generic[Charge]):
    """However long a call is, it has only as many media stored at once as one request may."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._room = asyncio.Semaphore(MAX_MEDIA)
        self._turnstile = asyncio.Lock()  # Or several prompts might each have part of the room that they need.
        self._escort_of: dict[Charge, asyncio.Task[None]] = {}
        self._unfinished: dict[asyncio.Task[None], int] = {}

    def start(self, prompt: Prompt, charges: list[Charge], tell: Callable[[Prompt | Exception], None]) -> None:
        """`tell` gets the prompt with its media stored, or why they can't be."""
        escort = asyncio.create_task(self._escort(prompt, tell))
        escort.add_done_callback(self._unfinished.pop)
        self._escort_of |= dict.fromkeys(charges, escort)
        self._unfinished[escort] = len(charges)

    def dismiss(self, charge: Charge) -> None:
        if (escort := self._escort_of.pop(charge, None)) and not escort.done():
            self._unfinished[escort] -= 1
            if not self._unfinished[escort]:
                escort.cancel()

    def charges(self) -> Iterable[Charge]:
        return self._escort_of.keys()

    async def gone(self) -> None:
        await asyncio.gather(*self._unfinished, return_exceptions=True)

    async def _escort(self, prompt: Prompt, tell: Callable[[Prompt | Exception], None]) -> None:
        async with AsyncExitStack() as stack:
            async with self._turnstile:
                images = sum(_VIDEO_IMAGES if medium.kind == "video" else 1 for medium in media_of(prompt))
                for _ in range(min(images, MAX_MEDIA)):
                    await stack.enter_async_context(self._room)
            try:
                (stored,) = await stack.enter_async_context(self._intake.prompts([prompt]))
            except Exception as error:
                tell(error)
            else:
                tell(stored)
                await asyncio.Future()  # Until it is dismissed.
