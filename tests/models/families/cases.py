"""The tiny models that the suite runs. Each file in tiny/ holds one family's `CASES` and `NO_EFFECT`.

A family's first case should have every kind of layer, since it alone runs the slower tests.
"""

import importlib
import os
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pytest

# With this set, every case runs every test, which is too slow for CI.
THOROUGH = bool(os.environ.get("GREENROOM_TEST_EVERY_FAMILY"))

# No size is a multiple of a vector, a panel or a page, so that every kernel's tail runs.
VOCAB_SIZE, WINDOW = 509, 37
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 78,
    "intermediate_size": 139,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 18,
    "max_position_embeddings": 512,
}


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    architecture: str  # A class of transformers.
    options: dict[str, Any]  # As in a published config.json. It is loaded both so and as transformers writes it.
    # Applied to the tensors of the checkpoint that has `options` as they are, for names that transformers won't write.
    rename: Callable[[str], str] | None = field(default=None, kw_only=True)
    leading: bool = field(default=False, kw_only=True)  # It runs the slower tests, as a first case does.


def families():
    """Each file in tiny/, by name."""
    names = (module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("tiny"))]))
    return {name: importlib.import_module(f"tests.models.families.tiny.{name}") for name in names}


def every_case():
    return [pytest.param(case, id=f"{name}-{case.name}") for name, x in families().items() for case in x.CASES]


def first_cases():
    firsts = [pytest.param(x.CASES[0], id=name) for name, x in families().items()]
    return every_case() if THOROUGH else firsts + [param for param in every_case() if param.values[0].leading]
