"""The two ways to run a step's launches: one by one, or as a CUDA graph."""

import ctypes
import time
import warnings
from collections.abc import Callable

import torch
import triton
import triton.language as tl

from greenroom.kernels.triton.recorder import Launch, Work
from greenroom.kernels.triton.sizes import Size

Wait = Callable[[], None]

_LAUNCHES_PER_BEAT = 16
_POLL_S = 0.0002
_DEFAULT_STAGES = 3  # Triton's.


class OneByOne:
    """For the interpreter, and for a GPU that isn't prepared, where each kernel is compiled when it first runs."""

    def __init__(self, launches: dict[Size, list[Work]], device: torch.device, progress: ctypes.c_uint64) -> None:
        self._launches = launches
        self._device = device
        self._progress = progress

    def start(self, size: Size) -> None:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's, of infinities and NaN.
            for launch in self._launches[size]:
                launch.run()
                self._progress.value += 1

    def mark(self, size: Size) -> Wait:
        return torch.cuda.synchronize if self._device.type == "cuda" else lambda: None


class Graphs:
    """A graph for each size. Replaying one calls nothing in Triton, so nothing can be compiled while serving."""

    def __init__(self, device: torch.device, progress: ctypes.c_uint64) -> None:
        self._progress = progress
        self._graphs: dict[Size, torch.cuda.CUDAGraph] = {}
        # Host memory that kernels write.
        self._pulse = torch.zeros(1, dtype=torch.int32, pin_memory=device.type == "cuda")

    def capture(self, size: Size, launches: list[Work]) -> None:
        """The inputs must hold a step with no rows, as the launches are run once to compile and load them."""
        launches = [
            run_fitted(launch, self._progress)
            for launch in (launches if size.decodes else with_beats(launches, self._pulse))
        ]
        self._graphs[size] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graphs[size], capture_error_mode="thread_local"):
            for launch in launches:
                launch.run()

    def start(self, size: Size) -> None:
        self._graphs[size].replay()

    def mark(self, size: Size) -> Wait:
        """Returns what waits for the work that is queued so far. A decode is too short to need progress reports."""
        done = torch.cuda.Event()  # type: ignore[no-untyped-call]
        done.record()

        def wait() -> None:
            seen = int(self._pulse)
            while not size.decodes and not done.query():  # type: ignore[no-untyped-call]
                time.sleep(_POLL_S)
                before, seen = seen, int(self._pulse)
                self._progress.value += seen != before
            done.synchronize()
            self._progress.value += 1

        return wait


def run_fitted(launch: Work, progress: ctypes.c_uint64) -> Work:
    """Launchers only estimate shared memory, so one that turns out to need too much loses stages."""
    try:
        launch.run()
    except triton.OutOfResources:
        if not isinstance(launch, Launch) or (stages := launch.options.get("num_stages", _DEFAULT_STAGES)) == 1:
            raise
        return run_fitted(launch._replace(options=launch.options | {"num_stages": stages - 1}), progress)
    progress.value += 1
    return launch


def with_beats(launches: list[Work], pulse: torch.Tensor) -> list[Work]:
    beating = []
    for first in range(0, len(launches), _LAUNCHES_PER_BEAT):
        beating += [*launches[first : first + _LAUNCHES_PER_BEAT], Launch(_beat, (1,), (pulse, first + 1), {})]
    return beating


@triton.jit(do_not_specialize=["count"])
def _beat(pulse, count):
    tl.store(pulse, count)
