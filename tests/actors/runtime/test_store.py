import os
from io import BytesIO

import anyio
import psutil
import pytest

from greenroom.actors.runtime.adapters import NoAdapter, OutOfBounds, open_adapter, read_modules
from greenroom.actors.runtime.rendezvous import run_folder
from greenroom.actors.runtime.store import Label, Missing, Store
from greenroom.actors.runtime.supervisor.control import serve_control
from greenroom.actors.runtime.supervisor.keeper import Keeper
from greenroom.models.adapters.files import ADAPTER_FILES
from greenroom.models.errors import ModelError


@pytest.fixture
def keeper(tmp_path):
    return Keeper(Store(tmp_path))


def put(keeper, **files):
    return keeper.put({name: BytesIO(data) for name, data in files.items()})


def survives(keeper, digest):
    keeper.sweep()
    keeper.sweep()
    return (keeper.store.contents / digest).exists()


def test_a_digest_covers_every_name_and_byte_and_equal_contents_are_kept_once(keeper):
    digests = [put(keeper, a=b"x", b=b"y"), put(keeper, a=b"xy", b=b""), put(keeper, a=b"x", c=b"y")]
    open_files = psutil.Process().num_fds()
    assert put(keeper, b=b"y", a=b"x") == digests[0]
    assert (len(set(digests)), psutil.Process().num_fds()) == (3, open_files)


def test_a_derived_file_goes_beside_its_content_and_is_not_hashed(monkeypatch):
    arrays = b"arrays" * 400_000

    async def add():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(serve_control, control, keeper, None)
            await anyio.to_thread.run_sync(keeper.store.add, digest, {"arrays": BytesIO(arrays)})
            tasks.cancel_scope.cancel()

    with run_folder(0) as (folder, control):
        digest = put(keeper := Keeper(Store(folder)), image=b"pixels")
        monkeypatch.delattr("greenroom.actors.runtime.store.sha256")
        anyio.run(add)
        found = {path.name: path.read_bytes() for path in (keeper.store.contents / digest).iterdir()}
        assert found == {"image": b"pixels", "arrays": arrays}
        assert not survives(keeper, digest)


def test_a_content_stays_while_it_is_named_or_held_and_no_longer(keeper):
    open_files = psutil.Process().num_fds()
    store, digest = keeper.store, put(keeper, image=b"pixels")
    with store.editing("pictures") as table:
        table["cat"] = Label(digest, "", 0)
    assert survives(keeper, digest)
    with store.hold(digest) as folder:
        with store.editing("pictures") as table:
            table.clear()
        assert survives(keeper, digest)
        assert (folder / "image").read_bytes() == b"pixels"
        assert (folder / "image").stat().st_nlink == 0, "a server that is killed would leave it on the disk"
    assert not survives(keeper, digest)
    assert psutil.Process().num_fds() == open_files
    with pytest.raises(Missing), store.hold(digest):
        pass


def test_an_edit_that_fails_changes_nothing(keeper):
    with pytest.raises(KeyError), keeper.store.editing("pictures") as table:
        table["cat"] = Label("0", "", 0)
        del table["dog"]
    assert keeper.store.table("pictures") == {}


def test_modules_come_in_vllms_two_forms():
    words = ["a=some/path=1,2", "", '{"name": "b", "path": "org/b", "base_model_name": "base"}']
    assert [(module.name, module.path) for module in read_modules(words)] == [("a", "some/path=1,2"), ("b", "org/b")]
    for word, cause in ("a", "takes name=path"), ("a=", "takes name=path"), ('{"name": "a"}', "`path`"):
        with pytest.raises(ModelError, match=cause):
            read_modules([word])


def test_only_regular_files_within_the_allowed_folder_are_opened(tmp_path):
    def read(path):
        with open_adapter(allowed / path, within=allowed) as files:
            return [file.read() for file in files.values()]

    allowed, config, weights = tmp_path.resolve() / "allowed", *ADAPTER_FILES
    for name in "allowed/good", "allowed/leaky", "allowed/pipe", "allowed/pickle", "allowed-not":
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / config).write_bytes(b"c")
    for name in "allowed/good", "allowed-not":
        (tmp_path / name / weights).write_bytes(b"w")
    (allowed / "leaky" / weights).symlink_to(tmp_path / "allowed-not" / weights)
    (allowed / "latest").symlink_to("good")
    (allowed / "door").symlink_to(tmp_path / "allowed-not")
    (allowed / "pickle/adapter_model.bin").touch()
    os.mkfifo(allowed / "pipe" / weights)

    assert read("good") == read("latest") == read(allowed / "good") == [b"c", b"w"]
    for path in "../allowed-not", "../absent", tmp_path / "allowed-not", "door", "leaky":
        with pytest.raises(OutOfBounds):
            read(path)
    with pytest.raises(NoAdapter, match="is a pickle"):
        read("pickle")
    with pytest.raises(ModelError, match="not a regular file"):
        read("pipe")
