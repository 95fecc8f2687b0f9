"""What each format's file provides."""

from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from greenroom.kernels.operations.codes import Coding
from greenroom.models.errors import ModelError
from greenroom.models.quantized.matrices import INTEGERS, StoredMatrix
from greenroom.models.quantized.site import Site

WHOLE_ROW = -1  # As a group's size.


class Recipe(NamedTuple):
    """What a config says of most layers. Only random weights need it: real tensors show how they are coded."""

    coding: Coding | None
    skipped: Iterable[str] | None = None  # Modules, as names, globs or "re:" and a regular expression.


class Format(msgspec.Struct, frozen=True, kw_only=True):
    """A format's fields are those of its quantization_config."""

    def check(self) -> None:
        """Refuses, by name, a variant that is not supported."""

    def codes_name(self, name: str) -> str:
        """The tensor that takes the place of a plain matrix's."""
        return name

    def find(self, site: Site) -> StoredMatrix | None:
        """None if the matrix was left as it was."""
        raise NotImplementedError

    def recipe(self) -> Recipe:
        raise NotImplementedError


def unsupported(variant: str, remedy: str = "") -> ModelError:
    return ModelError(f"the checkpoint is quantized with {variant}, which is not supported{remedy and f': {remedy}'}")


def check_bits(method: str, widths: Iterable[float]) -> None:
    for bits in widths:
        if bits not in INTEGERS:
            raise unsupported(f"{bits}-bit {method}", "integers must have 4 or 8 bits")
