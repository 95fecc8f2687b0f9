from functools import cache
from types import SimpleNamespace

import pytest

from tests.models.images.prompts import Prompts
from tests.models.images.reference import Reference
from tests.vision import tiny_gemma3, tiny_smolvlm


@pytest.fixture(scope="session")
def open_tiny(tmp_path_factory):
    @cache
    def open_tiny(write):
        folder = write(tmp_path_factory.mktemp("sighted"))
        prompts = Prompts(folder, tmp_path_factory.mktemp("images"))
        return SimpleNamespace(folder=folder, reference=Reference(folder), prompts=prompts)

    return open_tiny


@pytest.fixture(params=[tiny_smolvlm, tiny_gemma3], ids=["smolvlm", "gemma3"])
def tiny(request, open_tiny):
    return open_tiny(request.param)
