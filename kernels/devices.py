"""Which device runs the kernels."""

from importlib import import_module
from importlib.util import find_spec
from typing import Literal

import torch

from greenroom.kernels.cpu.device import Cpu
from greenroom.kernels.device import Device
from greenroom.messages.model import DeviceName

Choice = Literal["auto"] | DeviceName

_BUILT_FOR_GPUS = bool(torch.version.cuda or torch.version.hip)


def preload_device(choice: Choice) -> None:
    """Does the imports for a GPU that may be chosen. It touches none, so the process may still fork."""
    if (choice == "cuda" or (choice == "auto" and _BUILT_FOR_GPUS)) and find_spec("triton"):
        import_module("greenroom.kernels.gpu.device")


def open_device(choice: Choice = "cpu") -> Device:
    """Raises `ValueError`. A process that has opened a GPU, or looked for one, must not fork."""
    if choice == "cpu" or (choice == "auto" and not torch.cuda.is_available()):
        return Cpu()
    if not find_spec("triton"):
        raise ValueError("a GPU needs Triton: use --device cpu, or in Greenroom's clone, pip install '.[gpu]'")
    from greenroom.kernels.gpu.device import Gpu
    from greenroom.kernels.triton.chips import INTERPRETED

    if not (INTERPRETED or torch.cuda.is_available()):
        cause = "finds none" if _BUILT_FOR_GPUS else "was built without CUDA or ROCm"
        raise ValueError(f"--device cuda needs a GPU, but torch {torch.__version__} {cause}")
    return Gpu()
