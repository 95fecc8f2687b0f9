"""Prompt ids and pixel values, which must be exactly transformers'."""

import json
import subprocess
import sys

import numpy as np
import pytest

from greenroom.models.errors import ModelError
from greenroom.models.processors.processor import MediaError
from greenroom.models.processors.registry import load_processor
from greenroom.models.processors.tiles import tile_name
from tests.checkpoints import real_checkpoint
from tests.models.images.prompts import Prompts
from tests.models.images.reference import Reference
from tests.vision import SMOLVLM, noise, tiny_gemma3, tiny_smolvlm

SIZES = [(1, 1), (32, 32), (64, 33), (65, 33), (49, 98), (97, 49), (300, 2), (3, 200), (70, 61), (211, 40), (45, 130)]
PAN_AND_SCAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 30}


def check(folder, scratch, sizes, **options):
    """Returns how many tiles there were."""
    reference, prompts = Reference(folder), Prompts(folder, scratch)
    images = [noise(*size) for size in sizes]
    parts = ["Compare", *images[:-1], " with ", images[-1]]
    expected, prompt = reference.inputs(*parts, **options), prompts.make(reference.text(*parts), *images)
    assert prompt.ids == expected["input_ids"][0].tolist()
    assert expected.get("pixel_attention_mask", np.ones(1)).all()
    for span, pixels in zip(prompt.spans, expected["pixel_values"].flatten(0, -4), strict=True):
        arrays = prompts.arrays[span.digest]
        assert arrays[tile_name(span.piece)].dtype == np.uint8
        assert np.array_equal(arrays["levels"][arrays[tile_name(span.piece)], range(3)], pixels.permute(1, 2, 0))
    return len(prompt.spans)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"size": {"longest_edge": 101}, "resample": 3, "image_mean": [0.48, 0.45, 0.4], "image_std": [0.2, 0.3, 0.27]},
        {"size": {"longest_edge": 32}, "do_normalize": False},
        {"do_image_splitting": False},
        {"do_resize": False, "do_rescale": False},
    ],
)
def test_smolvlm(tmp_path, settings):
    check(tiny_smolvlm(tmp_path, **settings), tmp_path, SIZES)


def test_smolvlm_enlarges_to_4096_pixels_at_most(tmp_path):
    assert check(tiny_smolvlm(tmp_path, size={"longest_edge": 5000}), tmp_path, [(300, 3)]) == 2 * 128 + 1


@pytest.mark.thorough
def test_real_smolvlm_at_its_own_size(tmp_path):
    assert check(real_checkpoint(SMOLVLM), tmp_path, [(640, 481), (90, 400)]) == 17 + 5


def test_gemma3(tmp_path):
    assert check(tiny_gemma3(tmp_path, do_pan_and_scan=None), tmp_path, SIZES) == len(SIZES)


def test_gemma3_with_pan_and_scan(tmp_path):
    assert check(tiny_gemma3(tmp_path, **PAN_AND_SCAN), tmp_path, SIZES, **PAN_AND_SCAN) > len(SIZES) + 10


@pytest.mark.parametrize(
    ("settings", "cause"), [({"max_image_size": {"longest_edge": 64}}, "which is 32"), ({"resample": 9}, "resample")]
)
def test_settings_that_cant_be_followed_are_named(tmp_path, settings, cause):
    with pytest.raises(ModelError, match=cause):
        load_processor(tiny_smolvlm(tmp_path, **settings))


def test_a_tokenizer_that_disagrees_with_the_config_is_refused(tmp_path):
    config = tiny_smolvlm(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"image_token_id": 5}))
    with pytest.raises(MediaError, match=r"the id in config\.json"):
        Prompts(tmp_path, tmp_path).make("<image>", noise())


def test_a_processor_is_made_with_no_torch_and_no_pillow(tmp_path):
    code = (
        "import sys, pathlib; sys.modules.update(torch=None, PIL=None, transformers=None);"
        "from greenroom.models.processors.registry import load_processor;"
        "assert all(load_processor(pathlib.Path(x)) for x in sys.argv[1:])"
    )
    subprocess.run([sys.executable, "-c", code, tiny_smolvlm(tmp_path / "a"), tiny_gemma3(tmp_path / "b")], check=True)
