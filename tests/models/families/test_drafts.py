"""Verifying drafts gives the tokens and logprob bits of plain decoding, with every kind of cache and of weights."""

import pytest

from tests.drafting import Speaker, decode, speculate
from tests.models.adapters.serving import runner_with
from tests.models.adapters.written import Written
from tests.models.arena import Arena
from tests.models.families import test_features_on_triton as small
from tests.models.families import test_kv_codes as coded
from tests.models.families.cases import THOROUGH, VOCAB_SIZE, WINDOW, first_cases
from tests.models.families.scoring import random_tokens
from tests.models.quantized.cases import named
from tests.models.tables import Tables

GUESSES = [(3, 3), (15, 0), (1, 1), (0, 0), (7, 2), (15, 15), (4, 3), (1, 0), (11, 9)]


def check(arena, runner, prompt_tokens=WINDOW - 9, picks=2 * WINDOW, guesses=GUESSES, sequences=2, **fields):
    """Rejected rows are left in the cache, ahead of the rows that follow."""
    arena.fill_kv_with_nan()
    pages = iter(range(arena.pages))

    def speaker():
        tables = Tables(arena.info.cache_groups, pages)
        return Speaker(random_tokens(prompt_tokens), tables.for_chunk, VOCAB_SIZE, **fields)

    expected = decode(runner.run, speaker(), picks)
    assert min(pick.token for pick in expected) >= 0
    assert speculate(runner.run, [speaker() for _ in range(sequences)], expected, guesses) == [expected] * sequences


@pytest.mark.parametrize("case", first_cases() + named("gptq-moe-act-order", "ct-mixed"))
def test_each_family_verifies_drafts_unless_it_is_recurrent(saved):
    with Arena(saved.folder, "bfloat16") as arena:
        runner, groups = arena.runner(threads=1, max_model_len=256), arena.info.cache_groups
        if all(group.kind != "recurrent" for group in groups):
            check(arena, runner, picks=WINDOW)
        else:
            chunk = Speaker([1], Tables(groups, range(arena.pages)).for_chunk, VOCAB_SIZE).chunk([2])
            with pytest.raises(ValueError, match="recurrent state can't be taken back"):
                runner.run([chunk])


@pytest.mark.parametrize(
    ("case", "coding"),
    [(coded.SHARED_AND_SLIDING, "nvfp4"), (coded.CHUNKED, "fp8"), (coded.LATENT, "int8")],
    ids=["sliding", "chunked", "latent"],
)
def test_with_a_coded_cache(saved, coding):
    with Arena(saved.folder, "bfloat16", kv_coding=coding) as arena:
        check(arena, arena.runner(threads=1, max_model_len=256))


@pytest.mark.parametrize(("case", "quantization"), [(small.HEADS, name) for name in ("lossless", "int8", "int4")])
def test_across_attentions_spans_on_several_threads_with_quantized_weights(saved, quantization):
    with Arena(saved.folder, "bfloat16", quantization=quantization) as arena:
        check(arena, arena.runner(threads=3, max_model_len=320), prompt_tokens=240, picks=50, sequences=1)


@pytest.mark.parametrize("case", [small.HEADS])
def test_with_an_adapter(saved, tmp_path):
    written = Written(saved.model, tmp_path, r=3, target_modules=["v_proj", "down_proj", "lm_head"])
    with Arena(saved.folder, "float32") as arena:
        check(arena, runner_with(arena, written.folder), adapter=0)


@pytest.mark.parametrize(
    ("case", "coding", "adapted"), [(small.HEADS, "fp8", True), *([(small.LATENT, None, False)] if THOROUGH else [])]
)
def test_on_triton(saved, tmp_path, coding, adapted):
    with Arena(saved.folder, "float32", pages=4, device="cuda", kv_coding=coding) as arena:
        written = [Written(saved.model, tmp_path, r=3, target_modules=["v_proj"]).folder] if adapted else []
        fields = {"adapter": 0} if adapted else {}
        check(arena, runner_with(arena, *written), 2, picks=3, guesses=[(1, 0), (1, 1)], sequences=1, **fields)
