"""What the casts and the gateway of one server share."""

from collections.abc import Callable
from pathlib import Path

import anyio

from greenroom.actors.runtime.supervisor.casting import Casting
from greenroom.actors.runtime.supervisor.children import Children
from greenroom.messages.control import Tap


class Stage:
    def __init__(self, children: Children, run_folder: Path, review: Callable[[], None]) -> None:
        self.children = children
        self.run_folder = run_folder
        self.gateways = Casting()  # Their epochs and deaths, which go on while casts come and go.
        self.taps: list[Tap] = []
        self.news = anyio.Event()  # Set at the next change.
        self._review = review

    def changed(self) -> None:
        self._review()
        self.news.set()
        self.news = anyio.Event()
