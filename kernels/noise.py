"""The noise that the samplers draw with, for the host. It is SplitMix64's mixer over counters, and has no state."""

from math import log1p

GOLDEN, FIRST_MIXER, SECOND_MIXER = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_WORD = 2**64 - 1


def noise_key(seed: int, choice: int, position: int) -> int:
    """`position` is that of the token to be picked."""
    return _mix(_mix(_mix(0, seed), choice), position)


def exponential_noise(key: int, token: int) -> float:
    """The token whose weight over this is the greatest is picked."""
    return -log1p(-((_mix(key, token) >> 12) + 0.5) * 2**-52)


def _mix(key: int, counter: int) -> int:
    word = (key + (counter + 1) * GOLDEN) & _WORD
    word = (word ^ word >> 30) * FIRST_MIXER & _WORD
    word = (word ^ word >> 27) * SECOND_MIXER & _WORD
    return word ^ word >> 31
