"""For `greenroom doctor`: all that a loader does before it takes memory, for every rank in one process.

It reads a Setup as JSON from stdin, and prints its Findings as its last line.
"""

import sys
from pathlib import Path

import msgspec
import torch

from greenroom.actors.executor.checkpoints import open_checkpoint
from greenroom.actors.executor.loader import survey
from greenroom.actors.executor.ranks import take_device
from greenroom.actors.runtime.core import StartError
from greenroom.actors.runtime.findings import Findings
from greenroom.actors.runtime.planning import add_up
from greenroom.kernels.device import Device
from greenroom.messages.control import Setup
from greenroom.models.errors import ModelError


def examine(setup: Setup) -> Findings:
    """With no folder, only the machine."""
    options, findings = setup.options, Findings(str(torch.__version__))
    try:
        device = take_device(setup, options.device)
        findings.device, findings.kernel_path = _describe(device, options.device), device.path
        findings.hardware = survey(setup, device)
        if setup.folder:
            ranks = [
                open_checkpoint(options, Path(setup.folder), device, rank).info for rank in options.layout.all_ranks
            ]
            findings.model = add_up(ranks, setup.rank)
    except (StartError, ModelError) as error:
        findings.problem = str(error)
    return findings


def _describe(device: Device, choice: str) -> str:
    if device.place.type != "cpu":
        return f"{device.name}: {torch.cuda.get_device_name()}, the first of {torch.cuda.device_count()}"
    if device.name != "cpu":
        return f"{device.name}, in Triton's interpreter"
    if choice == "cpu":
        return "cpu, as --device says"
    built_for_gpus = torch.version.cuda or torch.version.hip
    return f"cpu, since torch {'finds no GPU' if built_for_gpus else 'was built without CUDA or ROCm'}"


if __name__ == "__main__":
    print("\n" + msgspec.json.encode(examine(msgspec.json.decode(sys.stdin.buffer.read(), type=Setup))).decode())
