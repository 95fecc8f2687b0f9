"""A model with no server around it."""

from greenroom.kernels.device import Memory
from greenroom.models.loading import Checkpoint
from greenroom.models.runner import Runner


def load_runner(checkpoint: Checkpoint, threads: int, cache: Memory | None = None, **sizes: int) -> Runner:
    """The sizes are those that `Runner` takes."""
    weights, progress = checkpoint.load_privately(threads), memoryview(bytearray(8))
    runner = Runner(checkpoint.manifest, checkpoint.device, weights, cache, threads=threads, progress=progress, **sizes)
    runner.warm_up()
    return runner
