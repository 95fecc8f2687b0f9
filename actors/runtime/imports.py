"""Keeping libraries from importing what they would use if they could. These are for Greenroom's own processes only."""

import sys
from importlib import import_module

from greenroom.messages.cast import Actor


def import_structlog_alone() -> None:
    """It would spend a quarter of a small actor's start on rich, for tracebacks that are never logged."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        try:
            import_module("structlog")
        finally:
            del sys.modules["rich"]


def keep_torch_out(actor: Actor) -> None:
    """transformers would import it, which costs these actors seconds and 150 MB for nothing."""
    if actor in (Actor.TOKENIZER, Actor.DETOKENIZER):
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]


def let_torch_in() -> None:
    """For a checkpoint's own code, which may import anything."""
    if "torch" in sys.modules and sys.modules["torch"] is None:
        del sys.modules["torch"]
