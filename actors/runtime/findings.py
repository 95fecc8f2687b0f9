"""What `greenroom doctor` learns from a process that has torch."""

import msgspec

from greenroom.actors.runtime.planning import Hardware
from greenroom.messages.model import ModelInfo


class Findings(msgspec.Struct):
    torch_version: str
    device: str = ""  # In words, with the reason.
    kernel_path: str = ""
    hardware: Hardware | None = None  # None if the device can't be had.
    model: ModelInfo | None = None
    problem: str | None = None
