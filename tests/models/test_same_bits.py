from types import SimpleNamespace

import pytest

from greenroom.kernels.limits import StepLimits
from greenroom.kernels.step import Pick
from greenroom.kernels.triton.inputs import Layout
from greenroom.kernels.triton.sizes import ladder
from greenroom.messages.sampling import Logprobs
from greenroom.models.same_bits import gives_same_bits


@pytest.mark.parametrize("seats", [37, 256])
def test_a_drift_in_any_one_of_a_gpus_decode_sizes_is_noticed(seats):
    sizes = ladder(4096, seats)

    def passes(drifting):
        def run(chunks):
            step = Layout(chunks).size
            drift = next(size for size in sizes if size.holds(step)) == drifting
            return [Pick(0, None, (Logprobs(-1.0 - drift, (), 1),) * len(chunk.targets)) for chunk in chunks]

        info = SimpleNamespace(vocab_size=10, cache_groups=(), pooler=None)
        return gives_same_bits(SimpleNamespace(info=info, limits=StepLimits(4096, 8192), run=run), seats)

    assert passes(None)
    assert not [size for size in sizes if size.decodes and not size.uneven and passes(size)]
