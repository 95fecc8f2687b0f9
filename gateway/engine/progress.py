"""A progress bar that appears only once the work has turned out to be long."""

import sys
from typing import NoReturn

from tqdm import tqdm

_DELAY_S = 2.0


def progress_bar(total: int, unit: str, *, shown: bool = True, done: int = 0) -> "tqdm[NoReturn]":
    watched = sys.stderr is not None and (sys.stderr.isatty() or "ipykernel" in sys.modules)
    return tqdm(
        total=total,
        initial=done,
        unit=unit,
        disable=not shown or sys.stderr is None,
        delay=_DELAY_S,
        mininterval=0.2 if watched else _DELAY_S,  # A log file keeps every redraw.
        miniters=0,
        smoothing=0,
        dynamic_ncols=True,
    )
