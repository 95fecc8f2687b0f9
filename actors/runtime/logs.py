"""Logging. Lines carry the actor and the request id, and never a prompt or an answer."""

import logging
import os
import traceback
from contextlib import suppress
from pathlib import Path

import structlog

from greenroom.messages.control import Setup

_STDERR_FD = 2


class _Stderr:
    """A log that can't be written, to a full disk or a closed pipe, must cost no stream."""

    def msg(self, line: str) -> None:
        with suppress(OSError):
            os.write(_STDERR_FD, f"{line}\n".encode(errors="backslashreplace"))

    debug = info = warning = error = critical = msg


def configure_logs(level: str, actor: str) -> None:
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
            structlog.dev.ConsoleRenderer(colors=os.isatty(_STDERR_FD), repr_native_str=False, pad_level=False),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=lambda *_: _Stderr(),
    )
    structlog.contextvars.bind_contextvars(actor=actor)


def about_model(label: str) -> dict[str, str]:
    """The field that tells apart the lines of a server's models, if it has several."""
    return {"model": label} if label else {}


def about_cast(setup: Setup) -> dict[str, str | int]:
    return {**about_model(setup.label), **({} if setup.replica_label is None else {"replica": setup.replica})}


def describe(error: BaseException) -> str:
    """An exception's type and where it was raised. Its text is left out, since that may quote a prompt."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    frames = traceback.extract_tb(error.__traceback__)[:-6:-1]
    return f"{type(error).__name__} at " + " < ".join(f"{Path(f.filename).name}:{f.lineno}" for f in frames)
