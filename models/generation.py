"""A checkpoint's own defaults for generation, and the operator's chat template."""

import os
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from greenroom.models.config import decode_options
from greenroom.models.errors import ModelError

_MAX_TEMPLATE_BYTES = 1 << 17

Share = Annotated[float, Meta(ge=0, le=1)]


class GenerationDefaults(msgspec.Struct, frozen=True):
    eos_token_id: int | tuple[int, ...] | None = None
    temperature: Annotated[float, Meta(ge=0, lt=1e38)] | None = None
    top_k: int | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, lt=1e38)] | None = None

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return (self.eos_token_id,) if isinstance(self.eos_token_id, int) else self.eos_token_id or ()


def load_generation_defaults(folder: Path) -> GenerationDefaults:
    """Checkpoints with no generation_config.json keep these fields in config.json."""
    for path in (folder / "generation_config.json", folder / "config.json"):
        if path.is_file():
            try:
                return msgspec.convert(decode_options(path.read_bytes()), GenerationDefaults)
            except (msgspec.ValidationError, ValueError, RecursionError) as error:
                raise ModelError(f"can't read {path}: {error}") from error
    return GenerationDefaults()


def read_chat_template(given: str) -> str:
    """`given` is a file, or a template."""
    try:
        is_inline = "{" in given and not os.path.isfile(given)  # noqa: PTH113 - Path raises for a long name.
        template = given if is_inline else Path(given).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ModelError(f"can't read --chat-template {given}: {getattr(error, 'strerror', 'not UTF-8')}") from error
    if not 0 < len(template.encode(errors="replace")) <= _MAX_TEMPLATE_BYTES:
        raise ModelError(f"--chat-template must hold from 1 to {_MAX_TEMPLATE_BYTES} bytes")
    return template
