"""What launchers need to know of a chip to choose their tiles."""

from typing import NamedTuple

import torch
import triton


class Chip(NamedTuple):
    name: str
    shared_bytes: int  # The most that one program may use.
    processors: int

    @property
    def has_tma(self) -> bool:
        """Whether matrices are best loaded by the tensor memory accelerator."""
        return self.name == "sm_90"

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")


A100 = Chip("sm_80", 166_912, 108)
H100 = Chip("sm_90", 232_448, 132)
MI300X = Chip("gfx942", 65_536, 304)
INTERPRETER = Chip("interpreter", 2**30, 4)

INTERPRETED: bool = triton.knobs.runtime.interpret  # By TRITON_INTERPRET=1, from before Triton was imported.

if INTERPRETED:
    from greenroom.kernels.triton import interpreter

    interpreter.adjust()


def chip_of(device: torch.device) -> Chip:
    if INTERPRETED:
        return INTERPRETER
    driver = triton.runtime.driver.active
    target, properties = driver.get_current_target(), driver.utils.get_device_properties(device.index or 0)
    name = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return Chip(name, properties["max_shared_mem"], properties["multiprocessor_count"])
