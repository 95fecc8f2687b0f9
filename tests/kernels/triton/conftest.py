import pytest

from tests.kernels.triton.programs import DTYPES


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param
