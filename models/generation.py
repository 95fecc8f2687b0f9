"""A checkpoint's own defaults for generation."""

from pathlib import Path

import msgspec

from greenroom.models.errors import ModelError


class GenerationDefaults(msgspec.Struct, frozen=True):
    eos_token_id: int | tuple[int, ...] | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return (self.eos_token_id,) if isinstance(self.eos_token_id, int) else self.eos_token_id or ()


def load_generation_defaults(folder: Path) -> GenerationDefaults:
    """Checkpoints with no generation_config.json keep these fields in config.json."""
    for path in (folder / "generation_config.json", folder / "config.json"):
        if path.is_file():
            try:
                return msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=GenerationDefaults)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise ModelError(f"can't read {path}: {error}") from error
    return GenerationDefaults()
