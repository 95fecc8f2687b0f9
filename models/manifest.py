"""The description at the end of the weights' memfd, which lets a runner start without the checkpoint."""

import os
import struct
from typing import Self

import msgspec

from greenroom.kernels.cpu.paths import choose_path
from greenroom.messages.model import ModelInfo
from greenroom.models.errors import ModelError
from greenroom.models.weights import Placement

MAGIC = b"greenrm1"
TRAILER = struct.Struct("<Q8s")  # The manifest's size, and the magic.


class Manifest(msgspec.Struct, frozen=True):
    info: ModelInfo
    config_json: bytes
    table: list[Placement]

    def append_to(self, fd: int) -> None:
        encoded = msgspec.msgpack.encode(self)
        os.pwrite(fd, encoded + TRAILER.pack(len(encoded), MAGIC), os.fstat(fd).st_size)

    @classmethod
    def read(cls, fd: int) -> Self:
        end = os.fstat(fd).st_size - TRAILER.size
        size_bytes, magic = TRAILER.unpack(os.pread(fd, TRAILER.size, end)) if end > 0 else (0, b"")
        if magic != MAGIC:
            raise ModelError("the arena holds no loaded model")
        try:
            return msgspec.msgpack.decode(os.pread(fd, size_bytes, end - size_bytes), type=cls)
        except msgspec.DecodeError as error:
            raise ModelError(f"the arena was written by another version of Greenroom: {error}") from None


def kernel_path() -> str:
    """The path that this process would run, which a manifest records and a runner must match."""
    try:
        return choose_path()
    except ValueError as error:
        raise ModelError(str(error)) from None
