"""A checkpoint's own defaults for generation, and the operator's chat template."""

import os
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from greenroom.messages.base import UNREADABLE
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
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None
    suppress_tokens: tuple[int, ...] = ()

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return (self.eos_token_id,) if isinstance(self.eos_token_id, int) else self.eos_token_id or ()


def load_generation_defaults(folder: Path) -> GenerationDefaults:
    """Checkpoints with no generation_config.json keep these fields in config.json, or in its text_config."""
    for path in (folder / "generation_config.json", folder / "config.json"):
        if path.is_file():
            try:
                options = msgspec.convert(decode_options(path.read_bytes()), dict[str, Any])
                inner = msgspec.convert(options.get("text_config") or {}, dict[str, Any])
                given = {name: x for name, x in options.items() if x is not None}
                return msgspec.convert(inner | given, GenerationDefaults)
            except (msgspec.ValidationError, ValueError, RecursionError) as error:
                raise ModelError(f"can't read {path}: {error}") from error
    return GenerationDefaults()


class _ProcessorTemplate(msgspec.Struct):
    chat_template: str


def read_processor_template(folder: Path) -> str | None:
    """Some multimodal checkpoints have a template only in this file, which a tokenizer doesn't read."""
    path = folder / "chat_template.json"
    try:
        return msgspec.json.decode(path.read_bytes(), type=_ProcessorTemplate).chat_template if path.is_file() else None
    except (OSError, *UNREADABLE) as error:
        raise ModelError(f"can't read {path}: {error}") from error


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
