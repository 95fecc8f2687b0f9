import os
import subprocess
import sys
from pathlib import Path

import pytest

from greenroom.models.errors import ModelError
from greenroom.models.hub import find_model, tokenizer_digest
from tests.checkpoints import tiny_checkpoint
from tests.mock_hub import GATED, mock_hub

# huggingface_hub reads its endpoint once, as it is imported.
FIND = """
import sys
from greenroom.models.hub import ModelError, find_model
try:
    print(find_model(*sys.argv[1:3], weights="dummy" not in sys.argv[3:], code="code" in sys.argv[3:]))
except ModelError as error:
    print(error)
"""


def find(hub, *arguments, then=""):
    command = [sys.executable, "-c", FIND + then, *arguments]
    return subprocess.run(command, env=os.environ | hub.environment, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def sharded(tmp_path):
    folder = tiny_checkpoint(tmp_path / "sharded", shards=2)
    (folder / "pytorch_model.bin").write_text("not wanted")
    return folder


def test_a_folder_is_used_as_it_is(tmp_path, monkeypatch):
    (tmp_path / "org/name").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert find_model("org/name") == tmp_path / "org/name"


def test_a_path_that_is_no_folder_is_never_looked_up_on_the_hub(tmp_path):
    with pytest.raises(ModelError, match="there is no folder"):
        find_model(str(tmp_path / "missing"))
    with pytest.raises(ModelError, match="is a file"):
        find_model(__file__)


def test_only_the_needed_files_are_downloaded_and_then_no_network_is_needed(sharded, tmp_path):
    with mock_hub({"some/model": sharded}, tmp_path) as hub:
        folder = Path(find(hub, "some/model"))
    assert set(hub.downloads) == {file.name for file in sharded.iterdir()} - {"pytorch_model.bin"}
    assert all((folder / name).read_bytes() == (sharded / name).read_bytes() for name in hub.downloads)
    assert find(hub, "some/model", then="print('huggingface_hub.hf_api' in sys.modules)") == f"{folder}\nFalse"


def test_no_weights_are_downloaded_for_a_dummy_load_and_a_real_one_then_gets_them(sharded, tmp_path):
    with mock_hub({"some/model": sharded}, tmp_path) as hub:
        folder = Path(find(hub, "some/model", "main", "dummy"))
        assert (folder / "tokenizer.json").exists()
        assert not list(folder.glob("*.safetensors"))
        assert len(list(Path(find(hub, "some/model")).glob("*.safetensors"))) == 2


@pytest.mark.parametrize("name", ["model-00002-of-00002.safetensors", "generation_config.json"])
def test_an_interrupted_download_is_completed(sharded, tmp_path, name):
    with mock_hub({"some/model": sharded}, tmp_path) as hub:
        missing = Path(find(hub, "some/model")) / name
        missing.resolve().unlink()
        missing.unlink()
        hub.downloads.clear()
        find(hub, "some/model")
    assert hub.downloads == [name]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [(["not a name"], "unknown model"), ([GATED], "is gated"), (["some/model", "v9"], "has no revision v9")],
)
def test_what_the_hub_refuses_is_explained(tiny_model, tmp_path, arguments, reason):
    with mock_hub({"some/model": tiny_model}, tmp_path) as hub:
        assert reason in find(hub, *arguments)


def test_code_is_downloaded_only_once_it_is_trusted(sharded, tmp_path):
    (sharded / "modeling.py").write_text("")
    with mock_hub({"some/model": sharded}, tmp_path) as hub:
        find(hub, "some/model")
        assert "modeling.py" not in hub.downloads
        assert Path(find(hub, "some/model", "main", "code"), "modeling.py").exists()


def test_a_hub_that_cannot_be_reached_is_one_line(tmp_path):
    with mock_hub({}, tmp_path) as hub:
        pass
    (line,) = find(hub, "some/model").splitlines()
    assert "could not be downloaded" in line


def test_the_digest_follows_the_template_and_the_defaults_but_not_the_readme(tmp_path):
    digests = []
    for name in "tokenizer.json", "chat_template.jinja", "generation_config.json", "README.md":
        (tmp_path / name).write_text("{}")
        digests.append(tokenizer_digest(tmp_path))
    assert len(set(digests)) == 3
    assert digests[-1] == digests[-2]


def test_the_digest_follows_code_only_if_it_is_trusted(tmp_path):
    before = tokenizer_digest(tmp_path, code=True)
    (tmp_path / "modeling.py").write_text("")
    assert tokenizer_digest(tmp_path) == before != tokenizer_digest(tmp_path, code=True)
