"""The tests that run only with GREENROOM_TEST_THOROUGH=1, since another test covers their mechanism more cheaply.

`@pytest.mark.thorough` holds back a whole test, and `@pytest.mark.thorough(but=[...])` all its cases except those whose
ids match one of those patterns.
"""

import os
from collections import defaultdict
from fnmatch import fnmatchcase

import pytest

THOROUGH = bool(os.environ.get("GREENROOM_TEST_THOROUGH"))


def hold_back(items):
    tests = defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("thorough"):
            tests[item.path, item.originalname, tuple(mark.kwargs.get("but", ()))].append(item)
    for (_, name, patterns), cases in tests.items():
        kept = [[case for case in cases if fnmatchcase(case.callspec.id, pattern)] for pattern in patterns]
        assert all(kept) or len(cases) == 1, f"{name} has no case for one of {patterns}"
        for case in cases:
            if not (THOROUGH or any(case in some for some in kept)):
                case.add_marker(pytest.mark.skip("set GREENROOM_TEST_THOROUGH=1"))
