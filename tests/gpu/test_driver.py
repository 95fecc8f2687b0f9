"""The ctypes layer, against a stand-in that reads its arguments as cuda.h declares them."""

import ctypes
import os
import re
from pathlib import Path

import pytest

from greenroom.kernels.device import DeviceError
from greenroom.kernels.gpu.driver import AccessDesc, AllocationProp, Driver, Location
from greenroom.kernels.gpu.memory import GpuStore

SIZE_BYTES = (3 << 20) + 5


@pytest.fixture
def library(stand_in):
    return ctypes.CDLL(str(stand_in / "libcuda.so"))


@pytest.fixture
def driver(stand_in):
    return Driver(str(stand_in / "libcuda.so"))


def permissions(address):
    return re.search(rf"^{address:x}-\w+ (...)", Path("/proc/self/maps").read_text(), re.MULTILINE)[1]


def test_the_structs_are_as_large_as_the_headers(library):
    sizes = (ctypes.c_size_t * 3).in_dll(library, "struct_sizes")
    assert list(map(ctypes.sizeof, (Location, AllocationProp, AccessDesc))) == list(sizes)


def test_memory_belongs_to_its_descriptor_and_can_be_mapped_read_only(driver, library):
    fd = driver.create(SIZE_BYTES)
    address = driver.map(fd, SIZE_BYTES, writable=True)
    assert permissions(address) == "rw-"
    ctypes.memmove(address + SIZE_BYTES - 4, b"last", 4)
    driver.unmap(address, SIZE_BYTES)
    assert library.outstanding() == 0

    address = driver.map(fd, SIZE_BYTES, writable=False)
    os.close(fd)
    assert (permissions(address), ctypes.string_at(address + SIZE_BYTES - 4, 4)) == ("r--", b"last")
    driver.unmap(address, SIZE_BYTES)
    assert library.outstanding() == 0


def test_a_failure_names_the_call_and_the_cause(driver, library):
    with pytest.raises(DeviceError, match=r"cuMemCreate failed: out of memory \(2\)"):
        driver.create(1 << 40)
    with pytest.raises(DeviceError, match=r"cuMemImportFromShareableHandle failed: invalid argument \(1\)"):
        driver.map(1 << 20, SIZE_BYTES, writable=False)
    assert library.outstanding() == 0


def test_memory_lasts_only_where_the_driver_has_descriptors(driver, library, monkeypatch):
    assert GpuStore(driver).lasting
    assert not GpuStore(None).lasting
    monkeypatch.setattr(ctypes.c_int.in_dll(library, "has_descriptors"), "value", 0)
    assert not GpuStore(driver).lasting
