"""Qwen3-VL's sizes, frames, patches and text, against transformers' processor."""

import json
import random

import numpy as np
import pytest

from greenroom.models.processors.processor import MediaError
from greenroom.models.processors.qwen3_vl import MAX_PIECE_TOKENS, Qwen3VlProcessor, _Area, _fitted, piece_name
from tests.models.families.tiny.qwen3_vl import CASES
from tests.qwen3_vl import (
    CHATS,
    IMAGES,
    VIDEOS,
    image,
    prepare,
    reference_inputs,
    reference_processor,
    video,
    write_processor,
)
from tests.videos import GIF

LARGE = {"size": {"shortest_edge": 64, "longest_edge": 1 << 24}}


def processor_in(folder, images=None, videos=None):
    (folder / "config.json").write_text(json.dumps(CASES[0].options))
    write_processor(folder, IMAGES | (images or {}), VIDEOS | (videos or {}))
    return Qwen3VlProcessor(folder)


def pixel_values(arrays):
    patches = np.concatenate([arrays[piece_name(piece)] for piece in range(arrays["grid"][0])])
    values = arrays["levels"][patches, np.arange(3)[:, None, None]]
    return np.broadcast_to(values, (len(values), 3, 2, 16)).reshape(len(values), -1)


@pytest.mark.parametrize(
    ("parts", "images", "videos"),
    [
        *((CHATS[name], {}, {}) for name in ("images", "mix")),
        ([image(70, 45), image(9, 7)], {"min_pixels": 900, "max_pixels": 1500, "resample": 2}, {}),
        ([video(47, rate=7), video(9, kind=GIF, rate=25)], {}, {}),
        ([video(40)], {}, {"max_frames": 7}),
        ([video(40, rate=30)], {}, {"fps": 5, "min_frames": 2}),
        ([video(3)], {}, {"fps": None, "num_frames": 6}),
        ([video(8)], {}, {"cap_pixels_per_frame": True, "max_video_tokens": 18}),
    ],
)
def test_ids_spans_and_pixels_match_transformers(tmp_path, parts, images, videos):
    ours, theirs = processor_in(tmp_path, images, videos), reference_processor(tmp_path)
    media, (text, expected) = prepare(ours, parts, tmp_path), reference_inputs(theirs, parts)
    ids = theirs.tokenizer.encode(ours.expand(text, media))
    assert ids == expected["input_ids"][0].tolist()
    covered = [at for span in ours.spans(ids, media) for at in range(span.start, span.end)]
    assert covered == expected["mm_token_type_ids"][0].nonzero().flatten().tolist()
    for kind, name in ("image", "pixel_values"), ("video", "pixel_values_videos"):
        if own := [arrays for medium, arrays in media if medium.kind == kind]:
            assert [(arrays["grid"] * [1, 2, 2]).tolist() for arrays in own] == expected[f"{kind}_grid_thw"].tolist()
            assert np.allclose(np.concatenate([pixel_values(arrays) for arrays in own]), expected[name], atol=1e-6)


def test_sizes_are_transformers_up_to_the_largest_piece_and_never_past_it():
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize as for_image
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as for_video

    chance = random.Random(0)
    for _ in range(20_000):
        height, width, frames = *(int(2 ** chance.uniform(5, 12.6)) for _ in range(2)), 2 * chance.randint(1, 384)
        for ours, theirs in [
            (_fitted("image", (width, height), 32, _Area()), for_image(height, width, 32, 1 << 16, 1 << 24)),
            (
                _fitted("video", (width, height), 32, _Area(4096, 24 << 20), frames),
                for_video(frames, height, width, 2, 32, 4096, 24 << 20),
            ),
        ]:
            assert ours[0] * ours[1] <= MAX_PIECE_TOKENS * 32**2
            assert ours == theirs[::-1] or theirs[0] * theirs[1] > MAX_PIECE_TOKENS * 32**2


def test_a_larger_image_or_frame_is_shrunk_and_keeps_its_shape(tmp_path):
    media = prepare(processor_in(tmp_path, LARGE, LARGE), [image(640, 320), video(2, (640, 320))], tmp_path)
    assert [arrays["grid"].tolist() for _, arrays in media] == [[1, 32, 64]] * 2


def test_a_video_of_one_frame_is_a_pair_of_it(tmp_path):
    [(_, arrays)] = prepare(processor_in(tmp_path), [video(1)], tmp_path)
    assert arrays["seconds"].tolist() == [0]
    assert np.array_equal(*arrays[piece_name(0)].transpose(2, 0, 1, 3))


@pytest.mark.parametrize("make", [lambda: image(402, 2), lambda: video(2, (404, 2))])
def test_a_sliver_is_refused(tmp_path, make):
    with pytest.raises(MediaError, match="more than 200 times as long"):
        prepare(processor_in(tmp_path), [make()], tmp_path)
