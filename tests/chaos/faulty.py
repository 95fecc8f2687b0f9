"""Actors with faults, for `greenroom swap ACTOR tests.chaos.faulty:ACTOR`.

A file in the folder that $FAULTS names turns a fault on. With none, they differ from the real ones only for POISON.
"""

import ctypes
import os
import pkgutil
import signal
from pathlib import Path

from greenroom.actors.runtime.supervisor.company import IMPLEMENTATIONS
from greenroom.messages.cast import Actor
from greenroom.messages.steps import Step
from greenroom.messages.wire import encode

_MARK = "poison!!"
# Each actor sees at least one of these fields, and finds the same bytes in it.
POISON = {"prompt": "Hi", "max_tokens": 4, "stop": _MARK, "cache_salt": _MARK, "seed": int.from_bytes(_MARK.encode())}


def segfault():
    ctypes.string_at(0)


def hang():
    while True:
        pass


def raise_an_error():
    raise ValueError(_MARK)


def run_out_of_memory():
    os.kill(os.getpid(), signal.SIGKILL)  # What the kernel would do.


HARMS = {harm.__name__: harm for harm in (segfault, hang, raise_an_error, run_out_of_memory)}


def __getattr__(name):
    """Made on demand, so that only the executor imports torch."""
    if name not in IMPLEMENTATIONS:
        raise AttributeError(name)
    folder = Path(os.environ["FAULTS"])
    poisoned = set()

    def harm_if(when, *, once=False):
        try:
            harm = HARMS[(file := folder / f"{name}.{when}").read_text()]
        except FileNotFoundError:
            return
        if once:
            file.unlink()
        harm()

    class Faulty(pkgutil.resolve_name(IMPLEMENTATIONS[Actor(name)])):
        @classmethod
        def build(cls, setup, plan, board):
            harm_if("at_start")
            return super().build(setup, plan, board)

        @classmethod
        def build_follower(cls, setup, plan, board):
            """Its faults are set with `when` as "rank1.once", say."""
            follower = super().build_follower(setup, plan, board)
            obey, rank = follower.obey, f"rank{setup.rank.number}"

            def obey_or_fail(order):
                harm_if(f"{rank}.once", once=True)
                if _MARK.encode() in encode(order):
                    harm_if(f"{rank}.on_poison")
                obey(order)

            follower.obey = obey_or_fail
            return follower

        def receive(self, message):
            harm_if("once", once=True)
            harm_if("always")
            if _MARK.encode() in encode(message) and hasattr(message, "id"):
                poisoned.add(message.id)
            working = isinstance(message, Step) or name != Actor.EXECUTOR
            if working and any(suspect.id in poisoned for suspect in self.suspects(message)):
                harm_if("on_poison")
            super().receive(message)

    return Faulty


class Faults:
    """The test's end of the folder."""

    def __init__(self, folder):
        self.folder = folder

    def set(self, actor, when, harm):
        (draft := self.folder / "draft").write_text(harm.__name__)
        draft.rename(self.folder / f"{actor}.{when}")

    def clear(self):
        for file in self.folder.iterdir():
            file.unlink(missing_ok=True)
