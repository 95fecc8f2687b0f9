"""A server whose model drafts for itself, in 8 bits."""

import json
import shutil

from tests.calls import metric
from tests.chaos.workload import FLAGS, calm_answers, under_load
from tests.servers import ONE_THREAD, greenroom, serve


def test_a_draft_model_changes_no_answer_outlives_the_executor_and_replays(tiny_model, tiny_adapters, calm, tmp_path):
    draft, away, journal = shutil.copytree(tiny_model, tmp_path / "draft"), tmp_path / "away", tmp_path / "journal"
    drafting = "--speculative-config", json.dumps({"model": str(draft), "num_speculative_tokens": 3})
    with serve(tiny_model, *FLAGS, *ONE_THREAD, *tiny_adapters, *drafting, "--record", journal) as server:
        draft.rename(away)  # A new executor finds it in the arena.
        assert calm_answers(server) == calm
        with under_load(server, calm) as load:
            server.kill("executor")
            load.wait_for_answers()
        before = metric(server, "greenroom_accepted_tokens_total"), metric(server, "greenroom_drafted_tokens_total")
        calm_answers(server, {"long": {"prompt": "Hi", "seed": 1, "max_tokens": 400, "ignore_eos": True}})
        accepted = metric(server, "greenroom_accepted_tokens_total") - before[0]
        assert accepted > (metric(server, "greenroom_drafted_tokens_total") - before[1]) / 2
    away.rename(draft)
    replayed = greenroom("replay", journal, "executor")
    assert replayed.returncode == 0, replayed.stdout + replayed.stderr
