"""Dividing layers into cache groups. All groups share one size of page, so each should have about as many bytes."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

MOST_GROUPS = 16  # Each is a page table for every sequence.
FULL_ENOUGH = 0.85


class Sized(Protocol):
    size_bytes: int


Layer = TypeVar("Layer", bound=Sized)


def form_groups(kinds: Sequence[Sequence[Layer]]) -> list[list[Layer]]:
    """The fewest groups with which every kind nearly fills its pages, or else those that fill them best.

    Only layers of one kind can share a group.
    """
    cuts = [[_cut(layers, count) for count in range(1, min(len(layers), MOST_GROUPS) + 1)] for layers in kinds]
    options = []
    for page_bytes in sorted({_largest_bytes(cut) for own in cuts for cut in own}):
        chosen = [next((cut for cut in own if _largest_bytes(cut) <= page_bytes), own[-1]) for own in cuts]
        largest_bytes = max(map(_largest_bytes, chosen))
        fill = min(sum(map(_size_bytes, cut)) / (len(cut) * largest_bytes) for cut in chosen)
        groups = [group for cut in chosen for group in cut]
        options.append(((max(len(groups), MOST_GROUPS), -min(fill, FULL_ENOUGH), len(groups), -fill), groups))
    return min(options, key=lambda option: option[0])[1] if options else []


def _cut(layers: Sequence[Layer], count: int) -> list[list[Layer]]:
    """Into so many groups, as evenly as giving the largest layer left to the smallest group will."""
    groups: list[list[Layer]] = [[] for _ in range(count)]
    for layer in sorted(layers, key=lambda layer: -layer.size_bytes):
        min(groups, key=_size_bytes).append(layer)
    return groups


def _size_bytes(group: Sequence[Sized]) -> int:
    return sum(layer.size_bytes for layer in group)


def _largest_bytes(groups: Sequence[Sequence[Sized]]) -> int:
    return max(map(_size_bytes, groups))
