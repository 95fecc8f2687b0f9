"""The manual's Python and curl examples run as they are written, on real weights.

Only the port differs, and SmolLM2-135M stands in for 360M. The examples that define a family and a scheduler are run by
tests/models/test_plugins.py and tests/chaos/test_swap.py.
"""

import re
import shutil
import subprocess

import pytest

from tests.loras import write_adapter
from tests.manual.pages import PAGES, blocks
from tests.servers import PATIENCE_S, serve
from tests.speech.sounds import clip, encode
from tests.vision import SMOLVLM, real_smolvlm, square

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIG = """version = 1
[defaults]
kv_cache_memory_bytes = "128M"
threads = 1
[[models]]
model = "{chat}"
max_model_len = 128
lora_modules = ["sql={folder}/sql-adapter"]
[[models]]
model = "{folder}/smolvlm"
served_model_name = "{smolvlm}"
max_model_len = 96
[[models]]
model = "sentence-transformers/all-MiniLM-L6-v2"
[[models]]
model = "openai/whisper-tiny"
"""
RUN_ELSEWHERE = {"models.md", "reliability.md"}
PRINTED = {  # Answers that are sampled may be anything.
    "python.md": "Berlin has",
    "responses.md": r"response\.(completed|incomplete)",
    "speech.md": r"(?i)\bthe\b",
    "structured-output.md": r"\A(yes|no)\n\Z",
}
CURL = [
    line for page in PAGES for block in blocks(page, "", "sh") for line in block.splitlines() if line.startswith("curl")
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, real_model):
    folder = tmp_path_factory.mktemp("examples")
    square("red").save(folder / "photo.jpg")
    (folder / "talk.mp3").write_bytes(encode(clip("english"), "mp3", "libmp3lame"))
    write_adapter(folder / "sql-adapter", real_model, targets=("q_proj",))
    real_smolvlm(folder / "smolvlm")
    (folder / "models.toml").write_text(CONFIG.format(chat=CHAT, folder=folder, smolvlm=SMOLVLM))
    return folder


@pytest.fixture(scope="module")
def here(folder):
    with serve(None, "--config", folder / "models.toml") as server:
        yield lambda example: example.replace(":8000", f":{server.port}").replace("360M", "135M")
        assert "replac" not in server.log


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page.name not in RUN_ELSEWHERE], ids=lambda p: p.name
)
def test_a_pages_python_runs(page, here, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    names = {}
    for block in blocks(page, "python"):
        exec(compile(here(block), page.name, "exec"), names)
    assert re.search(PRINTED.get(page.name, r"\n|."), capsys.readouterr().out)


@pytest.mark.skipif(not shutil.which("curl"), reason="curl isn't installed")
@pytest.mark.parametrize("line", [line for line in CURL if "$KEY" not in line])
def test_a_curl_line_is_answered(line, here, folder):
    command = f"{here(line)} --silent --fail-with-body --noproxy '*'"
    done = subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True, timeout=PATIENCE_S)
    assert done.returncode == 0 and done.stdout, done.stdout
