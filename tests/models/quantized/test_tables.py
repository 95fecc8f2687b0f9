import mmap

import pytest
import torch
from safetensors.torch import save_file

from greenroom.models.quantized.tables import Codes, Table
from greenroom.models.shards import Shards

SHAPE = (70, 1500)  # Several bands, of which the last is short.


def second_experts_table(folder, experts):
    save_file({"codes": experts}, folder / "model.safetensors")
    table = Table("codes", Shards(folder).look_up("codes"), SHAPE, index=1, transposed=True)
    assert len(list(table.bands())) > 2
    return table


@pytest.mark.parametrize("buffered", [False, True])
def test_a_transposed_table_is_put_together_from_its_bands(tmp_path, buffered):
    experts = torch.arange(3 * SHAPE[0] * SHAPE[1], dtype=torch.int32).view(3, *SHAPE)
    table = second_experts_table(tmp_path, experts)
    assert torch.equal(table.read(mmap.mmap(-1, 2 * table.size_bytes) if buffered else None), experts[1].T)


@pytest.mark.parametrize(("last_word", "alike"), [(0x77777777, True), (0x77777677, False)])
def test_codes_are_all_alike_only_if_the_last_band_agrees(tmp_path, last_word, alike):
    experts = torch.full((2, *SHAPE), 0x77777777, dtype=torch.int32)
    experts[1, -1, -1] = last_word
    assert Codes(second_experts_table(tmp_path, experts), bits=4, offset=1).are_all(8) == alike
