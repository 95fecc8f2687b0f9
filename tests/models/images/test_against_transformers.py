"""Greedy answers about images, and their logprobs, on tiny random checkpoints."""

import json
import shutil
from copy import copy

import pytest
from safetensors.torch import load_file, save_file

from greenroom.models.errors import ModelError
from greenroom.models.loading import Checkpoint
from tests.models.adapters.serving import check, runner_with
from tests.models.adapters.written import Written
from tests.models.arena import Arena
from tests.models.images.prompts import Prompt, answer
from tests.models.images.reference import Reference
from tests.models.quantized import writers
from tests.vision import noise, tiny_gemma3, tiny_smolvlm

FIRST, SECOND = noise(50, 70), noise(90, 20, seed=1)
PARTS = ["Look at ", FIRST, " and at ", SECOND, FIRST, " and tell them apart."]


def picks_of(tiny, folder=None, dtype="float32", count=8, **options):
    prompt = tiny.prompts.make(tiny.reference.text(*PARTS), FIRST, SECOND, FIRST)
    with Arena(folder or tiny.folder, dtype, **options) as arena:
        arena.fill_kv_with_nan()
        return answer(arena, arena.runner(threads=1, supply=tiny.prompts.supply()), prompt, count)


def check_picks(reference, picks):
    assert reference.errors(PARTS, [dict(pick.logprobs.top) for pick in picks]).max() < 1e-3


def edited(folder, into, **config):
    shutil.copytree(folder, into, dirs_exist_ok=True)
    (into / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return into


def test_float32_is_within_a_thousandth(tiny):
    check_picks(tiny.reference, picks_of(tiny))


def test_smolvlm_2_with_pixels_left_over_and_patches_in_threes(open_tiny):
    def write(folder):
        edits = {"architectures": ["SmolVLMForConditionalGeneration"], "model_type": "smolvlm"}
        tiny_smolvlm(folder / "first", vision={"image_size": 62, "patch_size": 5}, scale_factor=3)
        return edited(folder / "first", folder / "second", **edits)

    tiny = open_tiny(write)
    picks = picks_of(tiny)
    assert type(tiny.reference.model).__name__ == "SmolVLMForConditionalGeneration"
    check_picks(tiny.reference, picks)


def test_gemma3_with_a_window_that_is_shorter_than_an_image(open_tiny):
    tiny = open_tiny(lambda folder: tiny_gemma3(folder, window=5))
    check_picks(tiny.reference, picks_of(tiny))


@pytest.mark.parametrize("original_format", [True, False])
def test_the_bits_are_the_same_however_transformers_saves_it(tiny, tmp_path, original_format):
    tiny.reference.model.save_pretrained(tmp_path, save_original_format=original_format)
    assert picks_of(tiny, tmp_path) == picks_of(tiny)


@pytest.mark.parametrize(("quantization", "most"), [(None, 0.02), ("lossless", 0.02), ("int8", 0.1), ("int4", 0.6)])
def test_bfloat16_and_quantized_weights_are_near(tiny, quantization, most):
    picks = picks_of(tiny, dtype="bfloat16", quantization=quantization)
    assert tiny.reference.errors(PARTS, [dict(pick.logprobs.top) for pick in picks]).median() < most


@pytest.mark.parametrize("plain", [writers.NOT_LINEAR, ("embed",)], ids=["plain tower", "quantized tower"])
def test_a_quantized_checkpoint_matches_its_dequantized_weights(tiny, tmp_path, monkeypatch, plain):
    monkeypatch.setattr(writers, "NOT_LINEAR", plain)
    quantized, dequantized = (edited(tiny.folder, tmp_path / name) for name in ("quantized", "dequantized"))
    weights = writers.compressed_tensors(quantized, "W8A8")
    assert any("vision" in name for name in weights) == ("vision" not in plain)
    writers.write(dequantized, {name: x.float() for name, x in (writers.read(dequantized) | weights).items()})
    check_picks(Reference(dequantized), picks_of(tiny, quantized))


def test_a_tower_keeps_8_bits_or_more(tiny):
    formats = {"text": set(), "tower": set()}
    for weight in Checkpoint(tiny.folder, "auto", "int4").weights.declared:
        is_tower = any(word in weight.parts[0].name for word in ("vision", "connector", "projector"))
        formats["tower" if is_tower else "text"].add(getattr(weight, "format", "vector"))
    assert "int4" in formats["text"]
    assert formats["tower"] == {"int8", "bfloat16", "vector"}


@pytest.mark.parametrize("codes", [None, {"quant_method": "gptq", "bits": 4, "group_size": 32}])
def test_dummy_weights_see_images(tiny, tmp_path, codes):
    folder = edited(tiny.folder, tmp_path, quantization_config=codes)
    prompts = [tiny.prompts.make(tiny.reference.text(image), image) for image in (noise(seed=0), noise(seed=1))]
    with Arena(folder, dummy=True) as arena:
        runner = arena.runner(threads=1, supply=tiny.prompts.supply())
        first, second = (answer(arena, runner, prompt, 1)[0] for prompt in prompts)
    assert min(first.token, second.token) >= 0
    assert first != second


def test_an_adapter_changes_the_language_model_alone(tiny, tmp_path):
    written = Written(tiny.reference.model, tmp_path, r=3, target_modules=["q_proj", "down_proj"])
    check(written.folder, tiny.folder)
    (adapted := copy(tiny.reference)).model = written.model
    prompt = tiny.prompts.make(tiny.reference.text(*PARTS), FIRST, SECOND, FIRST)
    with Arena(tiny.folder, "float32") as arena:
        runner = runner_with(arena, written.folder, max_model_len=512, supply=tiny.prompts.supply())
        picks = answer(arena, runner, prompt, 4, adapter=0)
    check_picks(adapted, picks)
    assert picks != picks_of(tiny, count=4)


def test_with_its_tower_taken_out_a_checkpoint_gives_the_same_bits_for_text(tiny, tmp_path):
    file = edited(tiny.folder, tmp_path) / "model.safetensors"
    save_file({name: x for name, x in load_file(file).items() if "vision" not in name}, file)
    with Arena(tiny.folder) as sighted, Arena(tmp_path) as blind:
        assert (sighted.info.senses.kinds, blind.info.senses, blind.info.whole_tokens) == (("image",), None, 0)
        first, second = (answer(x, x.runner(threads=1), Prompt([5, 6, 7], ()), 4) for x in (sighted, blind))
    assert first == second


def test_patches_that_cant_be_merged_evenly_are_refused(tiny, tmp_path):
    with pytest.raises(ModelError, match="64 patches can't be merged"):
        Checkpoint(edited(tiny.folder, tmp_path, scale_factor=3, mm_tokens_per_image=9), "auto")


def test_triton_agrees_with_the_cpu(tiny):
    """A prompt with one tile, and then a step with none."""
    prompt = tiny.prompts.make(tiny.reference.text(SECOND), SECOND)
    prompt = Prompt(prompt.ids[: prompt.spans[0].end + 2], prompt.spans[:1])

    def picks_on(device):
        with Arena(tiny.folder, "float32", pages=16, device=device) as arena:
            runner = arena.runner(max_model_len=48, max_step_tokens=32, threads=1, supply=tiny.prompts.supply())
            return answer(arena, runner, prompt, 2)

    for ours, expected in zip(picks_on("cuda"), picks_on("cpu"), strict=True):
        assert dict(ours.logprobs.top) == pytest.approx(dict(expected.logprobs.top), abs=1e-4)
