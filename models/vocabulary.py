"""The bytes that each token stands for. With these, decoding needs no context and keeps a leading space."""

import json
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec
from tokenizers import AddedToken, Tokenizer

from greenroom.models.errors import ModelError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class _ListedToken(msgspec.Struct):
    content: str
    special: bool = False


class _TokenizerConfig(msgspec.Struct):
    added_tokens_decoder: dict[int, _ListedToken] = {}


class Vocabulary(NamedTuple):
    pieces: list[bytes]
    special_ids: frozenset[int] = frozenset()

    def piece(self, token: int) -> bytes:
        """Models often have more rows than their tokenizer has tokens. The extra ones stand for nothing."""
        return self.pieces[token] if token < len(self.pieces) else b""


@cache
def load_vocabulary(folder: Path) -> Vocabulary:
    path = folder / "tokenizer.json"
    if not path.is_file():  # transformers converts the older formats, and takes a second to import.
        from greenroom.models.tokenizer import TextEncoder

        return vocabulary_of(TextEncoder(folder).backend)
    try:
        tokenizer = Tokenizer.from_file(str(path))
        _add_listed_tokens(tokenizer, folder / "tokenizer_config.json")
    except Exception as error:
        raise ModelError(f"can't load the tokenizer in {folder}: {error}") from error
    return vocabulary_of(tokenizer)


def _add_listed_tokens(tokenizer: Tokenizer, path: Path) -> None:
    """transformers adds those that only the tokenizer's config lists, so prompts and answers may hold them."""
    options = json.loads(path.read_bytes()) if path.is_file() else {}
    listed = msgspec.convert(options, _TokenizerConfig, str_keys=True).added_tokens_decoder
    known = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
    missing = [listed[token_id] for token_id in sorted(listed) if listed[token_id].content not in known]
    tokenizer.add_tokens([AddedToken(token.content, special=token.special) for token in missing])


def vocabulary_of(tokenizer: Tokenizer) -> Vocabulary:
    ids = tokenizer.get_vocab(with_added_tokens=True)
    added = tokenizer.get_added_tokens_decoder()
    spell = _speller(tokenizer)
    pieces = [b""] * (max(ids.values(), default=-1) + 1)
    for token, token_id in ids.items():
        pieces[token_id] = token.encode() if token_id in added else spell(token)
    return Vocabulary(pieces, frozenset(token_id for token_id, token in added.items() if token.special))


def _speller(tokenizer: Tokenizer) -> Callable[[str], bytes]:
    decoder = tokenizer.decoder
    if decoder is None:
        return lambda token: b" " + token.encode()
    stages = repr(decoder)
    if "ByteLevel" in stages:
        alphabet = _byte_alphabet()
        return lambda token: b"".join(alphabet.get(letter) or letter.encode() for letter in token)

    def spell(token: str) -> bytes:
        if "ByteFallback" in stages and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoders treat the first token apart, by dropping its space for one. So this token goes second.
        text: str = decoder.decode(["a", token])
        return text.removeprefix("a").encode()

    return spell


def _byte_alphabet() -> dict[str, bytes]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and the others as the characters from U+0100 on."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): bytes([byte]) for byte in visible} | {chr(256 + n): bytes([b]) for n, b in enumerate(others)}
