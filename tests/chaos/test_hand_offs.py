"""Real replicas that prefill and decode apart: one server for each transport.

The tests that start a server of their own need GREENROOM_TEST_THOROUGH=1.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib import import_module
from itertools import count
from signal import SIGKILL

import pytest

from greenroom.gateway.replicas.router import SHORT_TOKENS
from tests import clusters, fleets
from tests.calls import metric
from tests.chaos.workload import BODIES, FLAGS, calm_answers
from tests.commands import command
from tests.models.families.saved import Saved
from tests.servers import ONE_THREAD, serve, start, wait_until
from tests.vision import noise, tiny_gemma3, user_says

ROLES = "prefill", "decode"
FILLER = " one two three four" * 40
SALTS = map(str, count())
PLAIN = {"prompt": list(range(10, 210)), "seed": 1, "max_tokens": 12, "ignore_eos": True, "logprobs": 2}


def lengthened(body):
    if "messages" in body:
        return body | {"messages": [{"role": "system", "content": FILLER}, *body["messages"]]}
    return body | {"prompt": (FILLER if isinstance(body["prompt"], str) else [7] * SHORT_TOKENS) + body["prompt"]}


def cold(server, bodies):
    """Each has a new salt, so that no replica has any of its pages."""
    return calm_answers(server, {name: body | {"cache_salt": next(SALTS)} for name, body in bodies.items()})


def peer(server, name, role):
    return metric(server, f"greenroom_kv_tier_{name}_total", tier="peer", role=role)


def computed(server, role):
    return metric(server, "greenroom_computed_tokens_total", role=role)


@contextmanager
def apart(model, folder, transport, *flags):
    roles = "--data-parallel-size", 2, "--prefill-replicas", 1, "--kv-transport", transport
    flags = *FLAGS, *ONE_THREAD, *roles, "--kv-cache-memory-bytes", "32M", *flags
    with serve(model, *flags, env={"FERRY_GATES": str(folder)}) as server:
        for number in range(2):
            server.replica(number).swap("kv_manager", "tests.chaos.held_ferry:Held")
        yield server


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gates")


@pytest.fixture(scope="module")
def shm(tiny_model, tiny_adapters, folder):
    with apart(tiny_model, folder, "shm", *tiny_adapters, "--record", folder / "journal") as server:
        yield server


@pytest.fixture(scope="module")
def tcp(tmp_path_factory, folder):
    """With sliding windows, images and codes."""
    model = tiny_gemma3(tmp_path_factory.mktemp("gemma3"), head_dim=32)
    with apart(model, folder, "tcp", "--max-model-len", 512, "--kv-cache-dtype", "fp8_e4m3") as server:
        yield server


@pytest.fixture(params=["shm", "tcp"])
def pair(request):
    return request.getfixturevalue(request.param)


def test_each_feature_has_the_bits_of_one_cast_and_the_decoder_computes_no_prompt(shm, server):
    bodies = {name: lengthened(body) for name, body in BODIES.items()}
    bodies["one token"] = PLAIN | {"max_tokens": 1}
    before = computed(shm, "decode")
    found = cold(shm, bodies)
    assert found == calm_answers(server, bodies)
    assert not any(answer.cached_tokens for answer in found.values())
    most_tokens = sum(body.get("n", 1) * (16 + body.get("max_tokens", 40)) for body in bodies.values())
    assert 400 < computed(shm, "decode") - before <= most_tokens < len(bodies) * SHORT_TOKENS / 2
    assert peer(shm, "read_bytes", "decode") == peer(shm, "written_bytes", "prefill") > 0
    assert not peer(shm, "faults", "decode")


def test_a_journal_of_either_side_replays_with_no_peer(shm, folder):
    cold(shm, {"": PLAIN})
    for number in range(2):
        assert "all match" in command("replay", folder / "journal", "kv_manager", "--replica", number).stdout


def test_damaged_pages_are_computed_again(pair, folder):
    expected, faults, before = cold(pair, {"": PLAIN}), peer(pair, "faults", "decode"), computed(pair, "decode")
    (damage := folder / "damage").touch()
    try:
        assert cold(pair, {"": PLAIN}) == expected
    finally:
        damage.unlink()
    assert peer(pair, "faults", "decode") == faults + 1
    assert computed(pair, "decode") - before > len(PLAIN["prompt"])


@pytest.mark.parametrize("role", ROLES)
def test_a_request_outlives_either_side_s_death_in_mid_transfer(pair, folder, role):
    expected, victim = cold(pair, {"": PLAIN}), pair.replica(ROLES.index(role))
    (gate := folder / f"hold-{role}").touch()
    with ThreadPoolExecutor() as threads:
        try:
            asked = threads.submit(cold, pair, {"": PLAIN})
            wait_until(lambda: gate.read_text().endswith("\n"), "a transfer")
            assert int(gate.read_text()) == victim.kill("kv_manager")
        finally:
            gate.unlink()
    assert asked.result() == expected
    for number in range(2):
        pair.replica(number).wait_until_idle()
    read_bytes = peer(pair, "read_bytes", "decode")
    assert cold(pair, {"": PLAIN}) == expected
    assert peer(pair, "read_bytes", "decode") > read_bytes, "no page has moved since"


def test_a_stream_goes_back_when_the_only_replica_that_decodes_is_wiped_out_in_mid_transfer(shm, folder):
    expected, rows = cold(shm, {"": PLAIN}), shm.replica(1).rows().values()
    (gate := folder / "hold-decode").touch()
    with ThreadPoolExecutor() as threads:
        try:
            asked = threads.submit(cold, shm, {"": PLAIN})
            wait_until(gate.read_text, "a transfer")
            for pid in (row.pid for row in rows if row.replica == 1):
                os.kill(pid, SIGKILL)
        finally:
            gate.unlink()
    assert asked.result() == expected
    assert "moving requests to other replicas" in shm.log


def compare_with_one_cast(server, bodies):
    """That is the one that `scale` leaves."""
    before = computed(server, "decode")
    found = cold(server, bodies)
    assert 0 < computed(server, "decode") - before < SHORT_TOKENS
    assert command("scale", 1, "--port", server.port).stdout == "The replicas are now 1.\n"
    assert cold(server, bodies) == found
    assert computed(server, "decode") - before > len(bodies) * SHORT_TOKENS


def test_images_windows_and_codes_have_the_bits_of_one_cast(tcp):
    said = user_says(noise(seed=0), FILLER[:400], noise(seed=1), "Compare them.")
    images = {"messages": said, "max_tokens": 12, "logprobs": True, "seed": 1, "n": 2}
    compare_with_one_cast(tcp, {"plain": PLAIN, "images": images})


@pytest.mark.thorough
@pytest.mark.parametrize("family", ["deepseek_v3", "llama4", "mamba2", "qwen3_5"])
def test_latent_chunked_and_recurrent_caches_have_the_bits_of_one_cast(family, tmp_path):
    model = Saved(import_module(f"tests.models.families.tiny.{family}").CASES[0], tmp_path / "model").folder
    bodies = {length: PLAIN | {"prompt": PLAIN["prompt"][:length], "n": 2} for length in (176, 191)}
    with apart(model, tmp_path, "shm", "--max-model-len", 256) as server:
        compare_with_one_cast(server, bodies)


@pytest.mark.thorough
@pytest.mark.parametrize("flag", ["--tensor-parallel-size", "--pipeline-parallel-size"])
def test_the_slices_of_all_ranks_move(tiny_model, tmp_path, flag):
    with apart(tiny_model, tmp_path, "shm", flag, 2) as server:
        compare_with_one_cast(server, {"plain": PLAIN, "choices": PLAIN | {"n": 2}})


@pytest.mark.thorough
def test_nodes_hand_over_to_each_other_and_the_one_that_is_left_does_both(tiny_model, tiny_adapters, server):
    bodies = {name: lengthened(BODIES[name]) for name in ("greedy", "several choices", "grammar", "adapter")}
    expected = calm_answers(server, bodies)
    with (
        fleets.nodes(2, tiny_model, *FLAGS, *tiny_adapters, roles=ROLES) as nodes,
        fleets.front([node.url for node in nodes], tiny_model, *tiny_adapters) as front,
    ):
        wait_until(lambda: metric(front, "greenroom_replica_healthy") == 2)
        assert cold(front, bodies) == expected
        assert peer(front, "read_bytes", "decode") == peer(front, "written_bytes", "prefill") > 0
        assert computed(front, "decode") < 2 * SHORT_TOKENS and not peer(front, "faults", "decode")
        nodes[0].stop(SIGKILL)
        assert cold(front, bodies) == expected


@pytest.mark.thorough
def test_ray_gives_replicas_their_roles(tiny_model):
    with clusters.cluster(GREENROOM_CLUSTER_KEY=fleets.KEY) as ray:
        ray.add(cpus=1)
        ray.add(cpus=1).wait()
        roles = "--data-parallel-size", 2, "--prefill-replicas", 1, "--ray-address", ray.address
        with start(tiny_model, *FLAGS, *roles, "--kv-cache-memory-bytes", "32M", env=ray.env) as front:
            front.wait_until_ready()
            assert sorted(replica.role for replica in clusters.serving(front, 2)) == sorted(ROLES)
            compare_with_one_cast(front, {"plain": PLAIN, "choices": PLAIN | {"n": 2}})
