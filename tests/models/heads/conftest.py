from functools import cache

import pytest

from tests.models.heads.cases import write_head


@pytest.fixture(scope="session")
def headed(save, tmp_path_factory):
    return cache(lambda name: write_head(name, save, tmp_path_factory.mktemp("head")))
