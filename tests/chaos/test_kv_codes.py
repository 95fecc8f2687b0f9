"""A server whose cache holds codes."""

from tests.calls import metric
from tests.chaos.workload import calm_answers, under_load
from tests.checkpoints import tiny_checkpoint
from tests.servers import serve
from tests.test_same_tokens import FEATURES, alone_and_cold, together, workload


def test_answers_are_the_same_together_from_the_cache_and_across_kills(tmp_path):
    bodies = workload(len(FEATURES), words=25, max_tokens=40)
    common = {"max_tokens": 120, "ignore_eos": True, "logprobs": 1, "temperature": 1}
    streams = {seed: {"prompt": list(range(10, 40 * seed)), "seed": seed, **common} for seed in (1, 2, 3)}
    with serve(
        tiny_checkpoint(tmp_path, head_dim=32), "--max-model-len", 512, "--kv-cache-dtype", "fp8_e4m3"
    ) as server:
        expected = alone_and_cold(server, bodies)
        assert {fingerprint.split("-")[3] for *_, fingerprint in expected} == {"kvfp8"}
        assert together(server, bodies) == expected
        with under_load(server, calm_answers(server, streams), streams) as load:
            for actor in "executor", "scheduler":
                server.kill(actor)
                load.wait_for_answers()
        hits = metric(server, "greenroom_prefix_cache_hit_tokens_total")
        assert together(server, bodies) == expected
        assert metric(server, "greenroom_prefix_cache_hit_tokens_total") > hits
