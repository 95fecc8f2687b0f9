"""With this folder on PYTHONPATH, an executor in Triton's interpreter gets its memory from the stand-in driver.

$STAND_IN names the folder that holds that library. A file there named `fault` makes the next step fail, once.
"""

import os
import sys
from pathlib import Path

if "executor" in sys.orig_argv:
    import ctypes

    import torch

    from greenroom.kernels.gpu import device, memory
    from greenroom.kernels.gpu.driver import Driver
    from greenroom.kernels.triton.replay import OneByOne

    folder, start = Path(os.environ["STAND_IN"]), OneByOne.start

    def start_or_fail(self, size):
        if (folder / "fault").exists():
            (folder / "fault").unlink()
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        start(self, size)

    def tensor_at(address, size_bytes):
        return torch.frombuffer((ctypes.c_char * size_bytes).from_address(address), dtype=torch.uint8)

    OneByOne.start = start_or_fail
    device.open_store = lambda: memory.GpuStore(Driver(str(folder / "libcuda.so")))
    memory._tensor_at = tensor_at
    memory.GpuStore.allocate = lambda self, size_bytes: memory.GpuMemory(torch.empty(size_bytes, dtype=torch.uint8))
    torch.cuda.synchronize = lambda: None
    torch.cuda.mem_get_info = lambda: (62 << 20, 64 << 20)
