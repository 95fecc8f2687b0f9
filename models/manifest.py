"""A description of loaded weights, which lets a runner start without the checkpoint."""

import os
from typing import Self

import msgspec

from greenroom.kernels.memfd import create_memfd
from greenroom.messages.base import UNREADABLE
from greenroom.messages.layout import Rank
from greenroom.messages.model import ModelInfo
from greenroom.models.errors import ModelError
from greenroom.models.quantized.codings import PartCoding
from greenroom.models.weights import Placement


class Manifest(msgspec.Struct, frozen=True):
    info: ModelInfo
    config_json: bytes
    table: list[Placement]
    code_folder: str | None = None  # The checkpoint's, if its own code is trusted.
    codings: dict[str, PartCoding] = {}
    draft: "Manifest | None" = None
    rank: Rank = Rank()
    taps: tuple[int, ...] = ()  # The layers that a head on the first rank reads. All slices must keep the same rows.

    def share(self) -> int:
        """Returns a memfd that holds it."""
        fd = create_memfd("manifest")
        with open(fd, "wb", closefd=False) as file:
            file.write(msgspec.msgpack.encode(self))
        return fd

    @classmethod
    def read(cls, fd: int) -> Self:
        try:
            return msgspec.msgpack.decode(os.pread(fd, os.fstat(fd).st_size, 0), type=cls)
        except UNREADABLE as error:
            raise ModelError(f"the arena was written by another version of Greenroom: {error}") from None
