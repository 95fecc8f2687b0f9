"""The CUDA driver's calls for memory that belongs to a descriptor, which torch doesn't offer. Names follow cuda.h."""

import ctypes
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_ulonglong, c_ushort, c_void_p

from greenroom.kernels.device import DeviceError

_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED = 102
_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED = 103
_ALLOCATION_TYPE_PINNED = 1
_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1
_LOCATION_TYPE_DEVICE = 1
_ALLOC_GRANULARITY_RECOMMENDED = 1
_ACCESS_FLAGS_PROT_READ = 1
_ACCESS_FLAGS_PROT_READWRITE = 3


class Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class AllocationProp(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", Location),
        ("win32HandleMetaData", c_void_p),
        ("compressionType", c_ubyte),
        ("gpuDirectRDMACapable", c_ubyte),
        ("usage", c_ushort),
        ("reserved", c_ubyte * 4),
    )


class AccessDesc(ctypes.Structure):
    _fields_ = (("location", Location), ("flags", c_int))


_Address = _Handle = _Flags = c_ulonglong
_PARAMETERS: dict[str, tuple[type, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorString": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuMemGetAllocationGranularity": (POINTER(c_size_t), POINTER(AllocationProp), c_int),
    "cuMemCreate": (POINTER(_Handle), c_size_t, POINTER(AllocationProp), _Flags),
    "cuMemExportToShareableHandle": (c_void_p, _Handle, c_int, _Flags),
    "cuMemImportFromShareableHandle": (POINTER(_Handle), c_void_p, c_int),
    "cuMemRelease": (_Handle,),
    "cuMemAddressReserve": (POINTER(_Address), c_size_t, c_size_t, _Address, _Flags),
    "cuMemAddressFree": (_Address, c_size_t),
    "cuMemMap": (_Address, c_size_t, c_size_t, _Handle, _Flags),
    "cuMemUnmap": (_Address, c_size_t),
    "cuMemSetAccess": (_Address, c_size_t, POINTER(AccessDesc), c_size_t),
}


class Driver:
    """For the first visible GPU. A process that has made one must not fork. Each failure is a `DeviceError`."""

    def __init__(self, library: str = "libcuda.so.1") -> None:
        self._library = ctypes.CDLL(library)
        for name, parameters in _PARAMETERS.items():
            getattr(self._library, name).argtypes = parameters
        self._call("cuInit", 0)
        self._device = c_int()
        self._call("cuDeviceGet", byref(self._device), 0)
        self._location = Location(_LOCATION_TYPE_DEVICE, 0)
        self._properties = AllocationProp(_ALLOCATION_TYPE_PINNED, _HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, self._location)

    def has_descriptors(self) -> bool:
        return self._has(_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) and self._has(
            _ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
        )

    def create(self, size_bytes: int) -> int:
        """Returns a descriptor. The memory goes back once every copy of that is closed and nothing maps it."""
        handle, fd = _Handle(), c_int()
        self._call("cuMemCreate", byref(handle), self._rounded(size_bytes), byref(self._properties), 0)
        try:
            self._call("cuMemExportToShareableHandle", byref(fd), handle, _HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0)
        finally:
            self._call("cuMemRelease", handle)
        return fd.value

    def map(self, fd: int, size_bytes: int, *, writable: bool) -> int:
        """Returns an address on the device. The size must be that which the memory was created with."""
        handle, address, size_bytes = _Handle(), _Address(), self._rounded(size_bytes)
        # The descriptor itself goes in place of the pointer.
        self._call("cuMemImportFromShareableHandle", byref(handle), fd, _HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        try:
            self._call("cuMemAddressReserve", byref(address), size_bytes, self._rounded(1), 0, 0)
            self._call("cuMemMap", address, size_bytes, 0, handle, 0)
        finally:
            self._call("cuMemRelease", handle)  # The mapping keeps a reference of its own.
        access = AccessDesc(self._location, _ACCESS_FLAGS_PROT_READWRITE if writable else _ACCESS_FLAGS_PROT_READ)
        self._call("cuMemSetAccess", address, size_bytes, byref(access), 1)
        return address.value

    def unmap(self, address: int, size_bytes: int) -> None:
        self._call("cuMemUnmap", address, self._rounded(size_bytes))
        self._call("cuMemAddressFree", address, self._rounded(size_bytes))

    def _has(self, attribute: int) -> bool:
        value = c_int()
        self._call("cuDeviceGetAttribute", byref(value), attribute, self._device)
        return bool(value.value)

    def _rounded(self, size_bytes: int) -> int:
        unit = c_size_t()
        self._call(
            "cuMemGetAllocationGranularity", byref(unit), byref(self._properties), _ALLOC_GRANULARITY_RECOMMENDED
        )
        return size_bytes + -size_bytes % unit.value

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            text = c_char_p()
            self._library.cuGetErrorString(status, byref(text))
            raise DeviceError(f"{name} failed: {(text.value or b'unknown error').decode()} ({status})")
