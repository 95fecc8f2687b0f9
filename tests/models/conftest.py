from functools import cache

import pytest

from tests.models.families.saved import Saved
from tests.models.quantized.cases import Quantized
from tests.models.quantized.written import Written


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    @cache
    def save(case):
        root = tmp_path_factory.mktemp("family")
        return Written(case, save(case.model), root) if isinstance(case, Quantized) else Saved(case, root)

    return save


@pytest.fixture
def saved(save, case):
    return save(case)
