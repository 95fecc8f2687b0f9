"""The tokens that tell Whisper what to do, and those that its checkpoint keeps it from writing."""

from pathlib import Path

import msgspec

from greenroom.messages.speech import SpeechTask
from greenroom.models.config import decode_options
from greenroom.models.errors import ModelError
from greenroom.models.vocabulary import Vocabulary

_LEAST_MULTILINGUAL_VOCAB = 51_865


class Habits(msgspec.Struct, frozen=True):
    """From generation_config.json."""

    suppress_tokens: tuple[int, ...] | None = None
    begin_suppress_tokens: tuple[int, ...] | None = None
    max_initial_timestamp_index: int | None = None
    is_multilingual: bool | None = None
    language: str | None = None  # That of a fine-tune.


def load_habits(folder: Path) -> Habits:
    path = next(filter(Path.is_file, (folder / "generation_config.json", folder / "config.json")))
    try:
        return msgspec.convert(decode_options(path.read_bytes()), Habits)
    except (OSError, ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ModelError(f"can't read {path}: {error}") from error


class Cues:
    """They are found in the vocabulary, since the configs of older checkpoints and of many fine-tunes lack them."""

    def __init__(self, vocabulary: Vocabulary, habits: Habits, vocab_size: int) -> None:
        from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

        ids = {piece[2:-2].decode(): token for token, piece in enumerate(vocabulary.pieces) if piece.startswith(b"<|")}
        try:
            self.end, self.start, self.previous = ids["endoftext"], ids["startoftranscript"], ids["startofprev"]
            self.tasks: dict[SpeechTask, int] = {"transcribe": ids["transcribe"], "translate": ids["translate"]}
            self.no_timestamps = ids["notimestamps"]
        except KeyError as error:
            raise ModelError(f"the tokenizer has no <|{error.args[0]}|>, which Whisper needs") from None
        self.no_speech, self.first_timestamp = self.no_timestamps - 1, self.no_timestamps + 1
        guess = vocab_size >= _LEAST_MULTILINGUAL_VOCAB
        self.is_multilingual = guess if habits.is_multilingual is None else habits.is_multilingual
        codes = [code for code in (LANGUAGES if self.is_multilingual else ["en"]) if code in ids]
        self.language_names: dict[int, str] = {ids[code]: LANGUAGES[code] for code in codes}
        spellings = TO_LANGUAGE_CODE | {spelling: code for code in codes for spelling in (code, f"<|{code}|>")}
        self.languages: dict[str, int] = {spelling: ids[code] for spelling, code in spellings.items() if code in codes}
