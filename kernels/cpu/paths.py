"""Which copy of the kernels runs."""

import os

from greenroom.kernels.cpu import _native

PATH_VARIABLE = "GREENROOM_KERNEL_PATH"
KERNEL_BUILD = _native.BUILD


def runnable_paths() -> list[str]:
    """The paths that this machine can run, the fastest first."""
    return _native.runnable_paths()


def choose_path() -> str:
    runnable = runnable_paths()
    path = os.environ.get(PATH_VARIABLE) or runnable[0]
    if path not in runnable:
        raise ValueError(f"{PATH_VARIABLE} is {path!r}, but this machine can run only {', '.join(runnable)}")
    return path
