"""Where memory can't outlive a process, as on ROCm. The CPU takes the same path when it is told to."""

import pytest

from greenroom.actors.executor.loader import PRIVATE_VARIABLE
from tests.chaos.workload import BODIES, FLAGS, calm_answers, under_load
from tests.checkpoints import tiny_checkpoint
from tests.servers import serve, wait_until

SOME = {name: BODIES[name] for name in ("greedy", "shared prefix, first", "shared prefix, second", "grammar")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, *FLAGS, "--device", "cpu", env={PRIVATE_VARIABLE: "1"}) as server:
        yield server


@pytest.mark.thorough
def test_a_new_executor_loads_the_weights_again_and_no_stream_is_lost(server):
    calm = calm_answers(server, SOME)
    with under_load(server, calm, SOME) as load:
        for _ in range(2):
            server.kill("executor")
            load.wait_for_answers()
    assert server.snapshot("scheduler")["roster"]["generation"] == 2
    assert "executor_standby" not in server.rows()


def test_weights_that_have_changed_on_disk_are_refused_until_they_are_put_back(server, folder):
    calm = calm_answers(server, SOME)
    tiny_checkpoint(folder, seed=1)
    server.kill("executor")
    wait_until(lambda: "weights_digest was" in server.log, "the refusal")
    tiny_checkpoint(folder)
    wait_until(lambda: "executor" in server.rows() and server.health() == 200, "an executor")
    assert calm_answers(server, SOME) == calm
