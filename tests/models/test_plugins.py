"""A family from another package: the example in docs/models.md, as a distribution on the path."""

import sys

import pytest

from greenroom.models import registry
from greenroom.models.errors import ModelError
from greenroom.models.loading import Checkpoint
from tests.checkpoints import tiny_checkpoint
from tests.manual.pages import blocks
from tests.models.arena import Arena
from tests.models.families.cases import SIZES, Case
from tests.models.families.saved import Saved
from tests.models.families.scoring import random_tokens, score

ERNIE = "Ernie4_5ForCausalLM"
EXAMPLE = blocks("docs/models.md", "python")[0]


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source, architecture=ERNIE):
        metadata = tmp_path / "site/other_family-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: other-family\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[greenroom.families]\n{architecture} = other_family:ERNIE\n")
        (tmp_path / "site/other_family.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "site")
        registry._plugins.cache_clear()

    yield install
    registry._plugins.cache_clear()
    sys.modules.pop("other_family", None)


def test_the_example_matches_transformers(install, tmp_path):
    install(EXAMPLE)
    saved, tokens = Saved(Case("ernie", ERNIE, SIZES | {"use_bias": True}), tmp_path), random_tokens(50)
    with Arena(saved.folder, "float32") as arena:
        ids, logprobs = score(arena, arena.runner(), tokens)
    assert "other_family" in sys.modules
    assert (logprobs - saved.logprobs(tokens).gather(1, ids)).abs().max() < 1e-3


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("import not_installed", "can't import other_family:ERNIE, the entry point for Llama.*not_installed"),
        ("ERNIE = 3", "other_family:ERNIE is not a Family that names LlamaForCausalLM"),
        (EXAMPLE, "other_family:ERNIE is not a Family that names LlamaForCausalLM"),
    ],
    ids=["broken", "no family", "another family"],
)
def test_a_faulty_entry_point_is_named(install, tmp_path, source, complaint):
    install(source, "LlamaForCausalLM")
    with pytest.raises(ModelError, match=complaint):
        Checkpoint(tiny_checkpoint(tmp_path / "model"), "auto")


def test_a_faulty_entry_point_harms_no_other_model(install, tmp_path):
    install("raise RuntimeError")
    assert Checkpoint(tiny_checkpoint(tmp_path / "model"), "auto").info.architecture == "LlamaForCausalLM"
