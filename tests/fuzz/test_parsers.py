"""A few seeds of each target. `scripts/fuzz-parsers` runs them for longer, guided by coverage."""

import random

import pytest

from tests.fuzz import answers, files, traffic

SEEDS = dict.fromkeys(answers.TARGETS, 1000) | dict.fromkeys(traffic.TARGETS, 300) | dict.fromkeys(files.TARGETS, 100)


@pytest.mark.parametrize("target", SEEDS, ids=lambda target: target.__name__)
def test_a_parser_keeps_its_promises(target):
    for seed in range(SEEDS[target]):
        try:
            target(random.Random(seed))
        except Exception as error:
            error.add_note(f"The seed is {seed}.")
            raise
