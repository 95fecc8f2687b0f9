"""What every target draws from. A target takes a `random.Random`: a seeded one in CI, and a `Tape` under a fuzzer."""

import io
import random
from itertools import pairwise

CHARACTERS = [*"ab \n\t\"'\\{}[]<>,:`", "é", "€", "😀", "\x00", "\x1c", "\x85", "\u2028", "\ufeff"]
_NUMBERS = [0, 1, -1, 12, 1.5, -2.5e-9, 1e300, 1 << 31, (1 << 63) - 1, -(1 << 63)]
_EDGES = [b"\0", b"\xff", b"\x7f", b"\x80", b"\0" * 8, b"\xff" * 8]


class Tape(random.Random):
    """Its draws are a fuzzer's bytes, so a small change to those is a small change to the case. Zeros follow them."""

    def __init__(self, data):
        super().__init__(0)
        self._data = io.BytesIO(data)

    def randbytes(self, n):
        return self._data.read(n).ljust(n, b"\0")

    def getrandbits(self, k):
        return int.from_bytes(self.randbytes(-(-k // 8)), "little") % (1 << k)

    def random(self):
        return self.getrandbits(16) / (1 << 16)


def some(chance, options, most):
    return [chance.choice(options) for _ in range(chance.randint(0, most))]


def text(chance, most=6, bits=CHARACTERS):
    return "".join(some(chance, bits, most))


def json_value(chance, string=text, depth=3):
    match chance.randrange(5 if depth else 3):
        case 0:
            return string(chance)
        case 1:
            return chance.choice(_NUMBERS)
        case 2:
            return chance.choice([None, True, False])
        case 3:
            return [json_value(chance, string, depth - 1) for _ in range(chance.randint(0, 3))]
    return json_object(chance, string, depth - 1)


def json_object(chance, string=text, depth=2):
    return {string(chance): json_value(chance, string, depth) for _ in range(chance.randint(0, 3))}


def pieces(chance, whole):
    """Of a string or of bytes. Some may be empty."""
    cuts = sorted(chance.randint(0, len(whole)) for _ in range(chance.randint(0, 12)))
    return [whole[start:end] for start, end in pairwise([0, *cuts, len(whole)])]


def damaged(chance, data, bits=()):
    """With a few flips, cuts, repeats and insertions, which may be of `bits`."""
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, size = chance.randint(0, len(data)), chance.choice([1, 2, 4, 8, 40])
        match chance.randrange(7):
            case 0 if at < len(data):
                data[at] ^= 1 << chance.randrange(8)
            case 1:
                del data[at : at + size]
            case 2:
                del data[at:]
            case 3:
                data[at:at] = data[(start := chance.randint(0, len(data))) : start + size]
            case 4:
                data[at : at + size] = chance.randbytes(size)
            case _:
                bit = chance.choice([*_EDGES, *bits])
                data[at : at + chance.choice([0, 1, len(bit)])] = bit
    return bytes(data)
