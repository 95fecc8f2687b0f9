"""Models and servers that tests share. A test that kills or swaps actors starts a server of its own."""

import gc
import os
from pathlib import Path

import pytest
import structlog

# Triton reads this when it is first imported, which torch or transformers may do.
if not any(Path(driver).exists() for driver in ("/dev/nvidiactl", "/dev/kfd")):
    os.environ.setdefault("TRITON_INTERPRET", "1")

os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's threads would spin on the other worker's core.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # Or a test's collector would act in each later fork.
pytest.register_assert_rewrite("tests.servers", "tests.chaos.workload")

from tests.checkpoints import real_checkpoint, tiny_checkpoint  # noqa: E402
from tests.grouping import group_for_workers  # noqa: E402
from tests.loras import adapter_flags  # noqa: E402
from tests.servers import ONE_THREAD, serve  # noqa: E402
from tests.thorough import hold_back  # noqa: E402


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_adapters(tiny_model, tmp_path_factory):
    """Flags for a server of `tiny_model`."""
    return adapter_flags(tmp_path_factory.mktemp("adapters"), tiny_model)


@pytest.fixture(scope="session")
def real_model():
    return real_checkpoint()


@pytest.fixture(scope="session")
def _tiny_server(tiny_model):
    with serve(tiny_model, *ONE_THREAD, "--served-model-name", "tiny") as server:
        yield server


@pytest.fixture(scope="session")
def _real_server(real_model):
    with serve(real_model, "--served-model-name", "HuggingFaceTB/SmolLM2-135M-Instruct") as server:
        yield server


@pytest.fixture
def tiny_server(_tiny_server):
    yield from _clean_afterwards(_tiny_server)


@pytest.fixture
def real_server(_real_server):
    yield from _clean_afterwards(_real_server)


@pytest.fixture(autouse=True)
def _log_level_stays():
    """A command that runs in a test's own process sets it, which would hide a later test's warnings."""
    wrapper_class = structlog.get_config()["wrapper_class"]
    yield
    structlog.configure(wrapper_class=wrapper_class)


def _clean_afterwards(server):
    """Recovery would hide a request that crashes an actor, so the same processes must be there afterwards."""
    pids = server.pids()
    yield server
    server.wait_until_idle(timeout_s=30)
    assert server.pids() == pids, f"an actor was replaced:\n{server.log[-4000:]}"


def pytest_configure(config):
    config.addinivalue_line("markers", "thorough(but): see tests/thorough.py")
    # The openai package says this at each use of /v1/completions.
    config.addinivalue_line("filterwarnings", "ignore:deprecated$:DeprecationWarning")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries' millions of objects live to the end, so no collection need walk them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report their objects as leaked.


@pytest.hookimpl(tryfirst=True)  # pytest-xdist reads the groups in its own.
def pytest_collection_modifyitems(items):
    hold_back(items)
    group_for_workers(items)
