import os
import socket
import tempfile
from pathlib import Path

import pytest

from greenroom.actors.runtime import rendezvous
from greenroom.actors.runtime.rendezvous import find_servers, run_folder


@pytest.fixture
def parent(monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # pytest's own are too long for a socket's path.
        monkeypatch.setattr(rendezvous, "_parents", lambda: [Path(folder)])
        yield Path(folder)


def folders_on(port):
    found = find_servers(port)
    for _, link in found:
        link.close()
    return [folder for folder, _ in found]


def test_a_server_is_found_by_its_port_while_it_runs_and_by_its_owner_only(parent, monkeypatch):
    with run_folder(80) as (folder, _), run_folder(8000):
        assert folders_on(80) == [folder]
        monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
        assert folders_on(80) == []
    assert not list(parent.iterdir())


def test_a_new_server_removes_the_folders_of_dead_ones_but_not_of_live_ones(parent):

    with run_folder(2) as (live, _):
        (dead := parent / "greenroom-1-abcdefgh").mkdir()
        with socket.socket(socket.AF_UNIX) as control:
            control.bind(str(dead / "control"))
        assert folders_on(1) == []
        with run_folder(3):
            assert (dead.exists(), live.exists()) == (False, True)
