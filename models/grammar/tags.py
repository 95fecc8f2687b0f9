"""Structural tags: vLLM's `structures` and `triggers`, and XGrammar's tree of formats."""

from typing import Any

from greenroom.models.grammar.builder import Builder
from greenroom.models.grammar.errors import GrammarError


def structural_tag(builder: Builder, spec: Any) -> str:
    raise GrammarError("Structural tags are not supported.")
