from tests.calls import call, complete, metric
from tests.servers import serve, wait_until


def test_metrics_count_what_the_server_has_done(tiny_model):
    name = 'a "quoted"\\name'
    with serve(
        tiny_model, "--served-model-name", name, "--max-model-len", 512, "--kv-cache-memory-bytes", "160K"
    ) as server:
        for _ in range(2):
            complete(server, prompt=[7] * 40, max_tokens=5, ignore_eos=True)
        call(server, "/v1/completions", {"prompt": ""})
        expected = {
            "greenroom_time_to_first_token_seconds_count": 2,
            "greenroom_inter_token_seconds_count": 8,
            "greenroom_request_seconds_count": 2,
            "greenroom_prefix_cache_hit_tokens_total": 32,
            "greenroom_preemptions_total": 0,
            "vllm:prompt_tokens_total": 80,
            "vllm:generation_tokens_total": 10,
            "vllm:num_requests_running": 0,
            "vllm:num_requests_waiting": 0,
            "vllm:kv_cache_usage_perc": 0,
        }
        assert {each: metric(server, each, model_name=name) for each in expected} == expected
        assert metric(server, "greenroom_requests_total", outcome="finished") == 2
        assert metric(server, "greenroom_requests_total", outcome="invalid") == 1
        assert metric(server, "vllm:cache_config_info", block_size="16") == 1
        assert metric(server, "vllm:lora_requests_info", max_lora="0") > 0

        server.kill("kv_manager")
        wait_until(lambda: metric(server, "greenroom_actor_restarts_total", actor="kv_manager") == 1, "the restart")
        assert metric(server, "greenroom_actor_restarts_total") == 1
