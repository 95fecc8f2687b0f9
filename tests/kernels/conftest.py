import pytest
import torch

from greenroom.kernels.cpu.paths import runnable_paths


@pytest.fixture(params=runnable_paths())
def path(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
