"""An encoder under signals. Its layers share their pages, so a step that was cut short leaves nothing of use."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from signal import SIGKILL, SIGSEGV

from tests.models.pooling.rig import vectors
from tests.pooling import TEXTS, tiny_pooler
from tests.servers import FIVE, serve, wait_until

COPIES = 20


def test_vectors_outlive_each_actor(tmp_path):
    tiny_pooler(tmp_path, "XLMRobertaModel")
    calm, answered, over = vectors(tmp_path, TEXTS).tolist() * COPIES, [0, 0], threading.Event()

    def keep_asking(client):
        while not over.is_set():
            status, text = server.request("/v1/embeddings", {"input": TEXTS * COPIES})
            assert status == 200, text
            assert [item["embedding"] for item in json.loads(text)["data"]] == calm
            answered[client] += 1

    def wait_for_answers():
        before = list(answered)
        wait_until(lambda: any(x.done() for x in clients) or all(map(int.__gt__, answered, before)), "answers")

    # Two of the longest texts don't fit in the cache, and one is longer than a step. A request goes in parts.
    flags = "--threads", 2, "--max-num-batched-tokens", 100, "--kv-cache-memory-bytes", "128K"
    flags += "--max-num-queued-reqs", 256
    with serve(tmp_path, *flags) as server, ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(keep_asking, client) for client in range(2)]
        try:
            wait_for_answers()
            for actor, number in [*((actor, SIGKILL) for actor in FIVE), ("executor", SIGSEGV)]:
                server.kill(actor, number)
                wait_for_answers()
        finally:
            over.set()
        for client in clients:
            client.result()
        server.wait_until_idle()
        assert sum(server.restarts().values()) == 6
