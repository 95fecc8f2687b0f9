from functools import cache

import pytest

from tests.models.families.saved import Saved


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    return cache(lambda case: Saved(case, tmp_path_factory.mktemp("family")))


@pytest.fixture
def saved(save, case):
    return save(case)
