"""Logging. Lines carry the actor and the request id, and never a prompt or an answer."""

import logging
import os
import sys
import threading
import traceback
import warnings
from functools import partial
from pathlib import Path
from typing import NoReturn

import structlog
from structlog.typing import EventDict, Processor

from greenroom.actors.runtime.outlet import Outlet
from greenroom.actors.runtime.scribe import catch_output
from greenroom.messages.control import Setup

log = structlog.get_logger()

_STDERR_FD = 2
_JSON_FD_VARIABLE = "GREENROOM_JSON_LOG_FD"  # Set by a supervisor, for itself and its children: the true stderr.


class _Sink(Outlet):
    def msg(self, line: str) -> None:
        self.write(f"{line}\n")

    debug = info = warning = error = critical = msg


def configure_logs(level: str, actor: str) -> None:
    json_fd = os.environ.get(_JSON_FD_VARIABLE)
    sink = _Sink(int(json_fd or _STDERR_FD))
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            *(_as_json(actor) if json_fd else _as_text()),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelNamesMapping()[level.upper()]),
        logger_factory=lambda *_: sink,
    )
    structlog.contextvars.bind_contextvars(actor=actor)
    if json_fd:
        _take_in_libraries()


def switch_to_json(level: str) -> None:
    """For a supervisor. From here on, all that it and its children write becomes lines of JSON on stderr."""
    if _JSON_FD_VARIABLE not in os.environ:
        os.set_inheritable(fd := os.dup(_STDERR_FD), True)
        os.environ[_JSON_FD_VARIABLE] = str(fd)
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        catch_output(_note_output)
    configure_logs(level, "supervisor")


def exit_with(error: Exception) -> NoReturn:
    """For one whose text names the cause."""
    if _JSON_FD_VARIABLE not in os.environ:
        sys.exit(f"error: {error}")
    log.error("could not start", reason=str(error))
    sys.exit(1)


def _as_text() -> list[Processor]:
    return [
        structlog.processors.TimeStamper(fmt="%H:%M:%S", utc=False),
        structlog.dev.ConsoleRenderer(colors=os.isatty(_STDERR_FD), repr_native_str=False, pad_level=False),
    ]


def _as_json(actor: str) -> list[Processor]:
    return [structlog.processors.TimeStamper(fmt="iso"), partial(_sign, actor), structlog.processors.JSONRenderer()]


def _sign(actor: str, logger: object, method: str, line: EventDict) -> EventDict:
    """A thread starts with no context, so the actor's name may be missing."""
    return {**dict.fromkeys(("timestamp", "level", "event")), "actor": actor, "pid": os.getpid(), **line}


def _note_output(text: str, pid: int, process: str) -> None:
    """It has no level of its own, and may be a process's last words. So no --log-level hides it."""
    unfiltered = structlog.wrap_logger(None, wrapper_class=structlog.BoundLogger)
    unfiltered.warning("output", text=text, pid=pid, process=process)


class _LibraryHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info and record.exc_info[1]
        tell = log.error if record.levelno >= logging.ERROR else log.warning
        try:
            tell("library", logger=record.name, text=record.getMessage(), **(_traced(error) if error else {}))
        except Exception:
            self.handleError(record)


def _take_in_libraries() -> None:
    """One that has a handler of its own writes to stderr, and so is caught as output."""
    logging.lastResort = _LibraryHandler(logging.WARNING)
    warnings.showwarning = lambda message, category, file, line, *_, **__: log.warning(
        "library", logger="warnings", text=f"{file}:{line}: {category.__name__}: {message}"
    )
    threading.excepthook = lambda news: log.error("a thread failed", **_traced(news.exc_value or news.exc_type()))
    # Only a supervisor or an understudy can end this way, and neither has seen a prompt.
    sys.excepthook = lambda kind, error, frames: log.error(
        "crashed", error=describe(error), traceback="".join(traceback.format_exception(error))
    )


def _traced(error: BaseException) -> dict[str, str]:
    return {"error": describe(error), "traceback": "".join(traceback.format_tb(error.__traceback__))}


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
