"""The weights that we unpack, against those that each format's own library dequantizes."""

import pytest
import torch

from tests.models.quantized.cases import CASES, named
from tests.models.quantized.fixture_files import products

ROUNDING = torch.finfo(torch.float32).eps


@pytest.mark.parametrize("case", named(*CASES))
def test_the_weights_are_the_librarys(case, saved):
    """To float32's last bits, since NVFP4's three factors can be multiplied in any order."""
    assert saved.unpacked.keys() == saved.by_the_library.keys() != set()
    for name, ours in saved.unpacked.items():
        expected = saved.by_the_library[name]
        if case.kept:
            assert ((products(ours) - expected).abs() <= 2 * ROUNDING * ours.abs().sum(1, keepdim=True)).all(), name
        else:
            assert ((ours - expected).abs() <= 2 * ROUNDING * expected.abs()).all(), name
