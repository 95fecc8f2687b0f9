"""Which device runs the kernels."""

from greenroom.kernels.cpu.device import Cpu
from greenroom.kernels.device import Device


def open_device() -> Device:
    return Cpu()
