"""A small vocabulary, and ways to run text or chance through a grammar's masks."""

import random

from greenroom.models.grammar import Grammars
from greenroom.models.vocabulary import Vocabulary

WORDS = ['{"', '":', '": "', '", "', '"}', "}}", "}\n", "\n\n", "  ", "name", "true", "null", "</", ">\n", "é", "<tool"]
WORDS += ["\n</parameter>"]


class Toy:
    """Every byte, a few words, an EOS, a special token that no format uses, and the added tokens."""

    def __init__(self, added=(), *, special=True):
        self.pieces = [bytes([byte]) for byte in range(256)] + [text.encode() for text in [*WORDS, "<eos>", "<pad>"]]
        self.eos, self.pad = len(self.pieces) - 2, len(self.pieces) - 1
        self.added = {text: len(self.pieces) + n for n, text in enumerate(added)}
        self.pieces += [text.encode() for text in added]
        self.special = frozenset([self.eos, self.pad, *(self.added.values() if special else ())])
        self.grammars = Grammars(Vocabulary(self.pieces, self.special), len(self.pieces) + 3, (self.eos,))
        # Closers and markers are favoured, so that walks end soon and try the markup often.
        favoured = {*b'"}]<>\n', *range(256, len(self.pieces))}
        self._weights = [40 if token in favoured else 1 for token in range(len(self.pieces))]

    def encode(self, text):
        ids, data = [], text.encode()
        while data:
            token = next((token for marker, token in self.added.items() if data.startswith(marker.encode())), data[0])
            ids.append(token)
            data = data[len(self.pieces[token]) :]
        return ids

    def decode(self, ids, shown=()):
        """As the detokenizer does with skip_special_tokens."""
        hidden = self.special - {self.added.get(marker) for marker in shown}
        return b"".join(self.pieces[token] for token in ids if token not in hidden).decode()

    def accepts(self, grammar, text):
        guide, ids = self.grammars.guide(grammar), [*self.encode(text), self.eos]
        return all(allows(guide.mask(ids[:n]), token) for n, token in enumerate(ids))

    def walk(self, grammar, seed, begin="", most_tokens=1500):
        """The ids of a random answer, without its EOS. None if it didn't end."""
        chance, guide, ids = random.Random(seed), self.grammars.guide(grammar), self.encode(begin)
        while len(ids) < most_tokens:
            options = allowed(guide.mask(ids))
            (token,) = chance.choices(options, [self._weights[option] for option in options])
            if token == self.eos:
                return ids
            ids.append(token)
        return None


def allows(mask, token):
    return bool(mask[token // 8] >> token % 8 & 1)


def allowed(mask):
    return [8 * at + bit for at, byte in enumerate(mask) if byte for bit in range(8) if byte >> bit & 1]
