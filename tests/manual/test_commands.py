"""The command lines in the manual are ones that the real parser takes, and the flags that it mentions exist."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from greenroom.gateway.cli import serve
from greenroom.gateway.cli.app import commands
from greenroom.gateway.cli.vllm_words import ALWAYS_ON, in_our_words
from tests.manual.pages import CONFIGURATION, PAGES, blocks
from tests.servers import ROOT

COMMANDS = typer.main.get_command(commands()).commands
SYNOPSIS = re.compile(r"\[[-A-Z]|\[flags\]| (ACTOR|DIR|N|PORT)\b")


def lines(page):
    for block in blocks(page, "", "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            line = line.replace("scripts/serve", "greenroom serve")
            if (found := re.search(r"(?:^|^\$ |\| )greenroom (\S[^|#]*)", line)) and not SYNOPSIS.search(found[1]):
                yield " ".join(found[1].split())


def served(line, monkeypatch):
    """The options with which `serve` would start."""
    models = []
    monkeypatch.setattr(serve, "RayPlacer", lambda *_: None)
    for name in "supervise", "supervise_front":
        monkeypatch.setattr(serve, name, lambda chosen, *_: models.extend(chosen))
    COMMANDS["serve"].main(in_our_words(shlex.split(line)[1:]), standalone_mode=False)
    return models


@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in lines(page)}))
def test_a_command_line_is_taken(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("models.toml").write_text(blocks(CONFIGURATION, "toml")[0])
    Path("in.jsonl").write_text(blocks("docs/batch.md", "json")[0])
    name, *words = in_our_words(shlex.split(line))
    if name == "serve":
        assert served(line, monkeypatch)
    else:
        assert not COMMANDS[name].make_context(name, words).args


def test_a_line_for_vllm_means_the_same(monkeypatch):
    theirs = f"serve m -tp 2 -pp=3 -dp 4 --lora-modules a=x b=y {' '.join(ALWAYS_ON)}"
    sizes = "--tensor-parallel-size 2 --pipeline-parallel-size 3 --data-parallel-size 4"
    [options] = served(theirs, monkeypatch)
    assert [options] == served(f"serve m {sizes} --lora-modules a=x --lora-modules b=y", monkeypatch)
    assert (options.layout.cast_ranks, options.lora_modules) == (6, ("a=x", "b=y"))


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*", text))


OURS = {flag for command in COMMANDS.values() for one in command.params for flag in (*one.opts, *one.secondary_opts)}


def test_the_flags_that_a_user_of_vllm_must_replace_are_not_ours():
    text = (ROOT / "docs/from-vllm.md").read_text()
    theirs = flags_in(" ".join(re.findall(r"^\| ([^|]*)\|", text, re.MULTILINE)))
    serving = {flag for one in COMMANDS["serve"].params for flag in one.opts}
    assert theirs & serving == {"--api-key", "--config"}
    assert flags_in(text) - theirs - serving == set(ALWAYS_ON)


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "from-vllm.md"], ids=lambda page: page.name)
def test_a_flag_that_is_mentioned_exists(page):
    scripts = flags_in(" ".join(path.read_text() for path in (ROOT / "scripts").rglob("*") if is_source(path)))
    mentioned = flags_in(" ".join(re.findall(r"(?<!`)`(--[^`]*)`", page.read_text())))
    assert mentioned - OURS - scripts - {"--num-cpus"} == set()  # That one is Ray's.


def is_source(path):
    return path.is_file() and path.suffix != ".pyc"
