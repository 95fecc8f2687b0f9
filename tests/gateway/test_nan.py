import shutil
from concurrent.futures import ThreadPoolExecutor

from safetensors.torch import load_file, save_file

from tests.calls import call, complete
from tests.servers import serve

CURSED = 77


def test_a_request_whose_logits_are_nan_fails_alone_and_spoils_no_page(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "cursed")
    weights = load_file(tiny_model / "model.safetensors")
    weights["model.embed_tokens.weight"][CURSED] = float("nan")
    save_file(weights, folder / "model.safetensors")
    innocent = {"prompt": [9] * 40, "max_tokens": 100, "ignore_eos": True, "logprobs": 0, "logit_bias": {CURSED: -100}}
    with (
        serve(folder, "--max-model-len", 256, "--kv-cache-memory-bytes", "160K") as server,
        ThreadPoolExecutor() as threads,
    ):
        alone, pids = complete(server, **innocent), server.pids()
        for salt in map(str, range(4)):  # By the end, every page has held NaN.
            beside = threads.submit(complete, server, **innocent)
            failed = call(server, "/v1/completions", {"prompt": [8] * 32 + [CURSED] * 200, "cache_salt": salt})
            assert (failed.status, failed.json["error"]["message"]) == (500, "The model's output is not finite.")
            assert beside.result() == alone
        again = call(server, "/v1/completions", {**innocent, "prompt": [8] * 40, "cache_salt": salt})
        assert again.json["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert complete(server, **innocent, cache_salt="cold") == alone
        assert server.pids() == pids
