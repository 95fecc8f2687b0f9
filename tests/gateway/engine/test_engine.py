import asyncio
import dataclasses
import json
import os
import pickle
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy
import psutil
import pydantic
import pytest

from greenroom import Engine, EngineError, InvalidRequestError, SamplingParams
from greenroom.actors.runtime.link import Link
from greenroom.gateway.cli.connection import Connection
from greenroom.messages.cast import Actor
from greenroom.messages.control import Done, ListProcesses, Processes, Swap
from tests.calls import call
from tests.servers import PATIENCE_S, wait_until

QUEUE = 16
HELLO = [{"role": "user", "content": "Hello, café 日本"}]
SHORT = SamplingParams(max_tokens=6, seed=1, ignore_eos=True)
ENDLESS = SamplingParams(n=QUEUE, ignore_eos=True)
LIGHT = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "light", "parameters": LIGHT, "strict": True}}]


@pytest.fixture(scope="module")
def _engine(tiny_model):
    """Made in a thread that then ends, as a web framework's start-up hook would."""
    with ThreadPoolExecutor(1) as thread:
        made = thread.submit(Engine, tiny_model, kv_cache_memory_bytes="64M", max_num_queued_reqs=QUEUE)
    with made.result() as engine:
        yield engine
        processes, folder = [psutil.Process(row.pid) for row in rows(engine).values()], folder_of(engine)
    assert not [process for process in processes if process.is_running()]
    assert not folder.exists()
    assert "greenroom" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(EngineError, match="closed"):
        engine.generate("Hi")


@pytest.fixture
def engine(_engine):
    yield _engine
    wait_until(lambda: not any(row.queue_depth for row in rows(_engine).values()), "the actors to be idle")


def folder_of(engine):
    return Path(engine._courier._socket_path).parent


def ask(engine, message, expected):
    channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    channel.connect(str(folder_of(engine) / "control"))
    with closing(Link(channel)) as link:
        return Connection(folder_of(engine), link).ask(message, expected, PATIENCE_S)


def rows(engine):
    return {row.actor: row for row in ask(engine, ListProcesses(), Processes).rows}


def by_id(logprobs):
    return logprobs and {str(token): dataclasses.asdict(entry) for token, entry in logprobs.items()}


@pytest.mark.parametrize("prompt", ["The price is", [5, 6, 7, 300]])
def test_a_completion_equals_the_http_servers_bit_for_bit(engine, tiny_server, prompt):
    fields = {"n": 3, "max_tokens": 24, "temperature": 0.9, "top_k": 50, "frequency_penalty": 0.5, "stop": ["er"]}
    fields |= {"logprobs": 2, "prompt_logprobs": 2}
    (result,) = engine.generate(prompt, SamplingParams(**fields))
    extras = {"seed": result.seed, "return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = call(tiny_server, "/v1/completions", {"prompt": prompt, **fields, **extras}).json

    assert engine.fingerprint == reply["system_fingerprint"]
    assert result.prompt_token_ids == reply["choices"][0]["prompt_token_ids"]
    assert list(map(by_id, result.prompt_logprobs)) == reply["choices"][0]["prompt_logprobs"]
    for ours, theirs in zip(result.outputs, reply["choices"], strict=True):
        for name in ("index", "text", "token_ids", "finish_reason", "stop_reason"):
            assert getattr(ours, name) == theirs[name]
        tops = [{f"token_id:{token}": entry.logprob for token, entry in top.items()} for top in ours.logprobs]
        assert tops == theirs["logprobs"]["top_logprobs"]
        assert ours.cumulative_logprob == sum(theirs["logprobs"]["token_logprobs"])


def test_a_tool_call_equals_the_http_servers_and_can_be_answered(engine, tiny_server):
    tools = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    (output,) = engine.chat(HELLO, SamplingParams(seed=3, max_tokens=300), **tools)[0].outputs
    body = {"messages": HELLO, "seed": 3, "max_tokens": 300, "return_token_ids": True, **tools}
    (choice,) = call(tiny_server, "/v1/chat/completions", body).json["choices"]

    (made,) = output.tool_calls
    assert (output.token_ids, output.finish_reason) == (choice["token_ids"], "tool_calls")
    assert {"name": made.name, "arguments": made.arguments} == choice["message"]["tool_calls"][0]["function"]
    assert json.loads(made.arguments).keys() == {"on"}
    history = [*HELLO, output.message, {"role": "tool", "tool_call_id": made.id, "content": "done"}]
    spelled = call(tiny_server, "/tokenize", {"messages": history, "tools": TOOLS}).json["tokens"]
    assert engine.chat(history, SHORT, tools=TOOLS)[0].prompt_token_ids == spelled


def test_far_more_prompts_than_the_queue_holds_come_back_in_order_each_with_its_own_params(engine):
    prompts = [[3 + index, 7] for index in range(25 * QUEUE)]
    params = [SamplingParams(seed=index, max_tokens=1 + index % 5, ignore_eos=True) for index in range(len(prompts))]
    results = engine.generate(iter(prompts), params)
    assert [result.prompt_token_ids for result in results] == prompts
    assert [len(result.outputs[0].token_ids) for result in results] == [one.max_tokens for one in params]
    assert results[-1] == engine.generate(prompts[-1], params[-1])[0]


def test_prompts_may_come_in_any_usual_form(engine):
    (text,) = engine.generate("Hi there", SHORT)
    ids = text.prompt_token_ids
    forms = [
        ids,
        tuple(ids),
        numpy.array(ids),
        list(numpy.array(ids)),
        {"prompt_token_ids": ids},
        {"prompt": "Hi there"},
    ]
    results = [*engine.generate(forms, SHORT), *(engine.generate(form, SHORT)[0] for form in forms)]
    assert [result.outputs for result in results] == [text.outputs] * 12
    assert len(engine.generate(numpy.array([ids, ids]), SHORT)) == len(engine.chat([HELLO, HELLO], SHORT)) == 2
    assert engine.generate([]) == engine.chat([]) == []
    assert engine.generate("cut \ud83c", SHORT)[0].outputs == engine.generate("cut \ufffd", SHORT)[0].outputs


def test_unseeded_prompts_get_seeds_of_their_own_and_a_repeat_is_cached(engine):
    prompt, params = list(range(100, 200)), SamplingParams(max_tokens=2, cache_salt="repeat")
    first, second = engine.generate(prompt, params) + engine.generate(prompt, params)
    assert first.seed != second.seed
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 96)


def test_a_pydantic_class_constrains_the_answer(engine):
    class Light(pydantic.BaseModel, extra="forbid"):
        on: bool

    (result,) = engine.chat(HELLO, SamplingParams(seed=0, structured_outputs={"json": Light}))
    assert Light.model_validate_json(result.outputs[0].text).on in (True, False)


async def test_every_method_gives_the_same_answers_inside_a_running_loop(engine):
    params = SamplingParams(n=2, max_tokens=12, seed=5, logprobs=1)
    for given, whole, awaited, stream, astream in (
        (["One", "Two"], engine.generate, engine.agenerate, engine.stream, engine.astream),
        ([HELLO, HELLO * 2], engine.chat, engine.achat, engine.stream_chat, engine.astream_chat),
    ):
        results = whole(given, params)
        assert await awaited(given, params) == results
        for chunks in (list(stream(given, params)), [chunk async for chunk in astream(given, params)]):
            assert {chunk.prompt_index: chunk.result for chunk in chunks if chunk.result} == dict(enumerate(results))
            own = [chunk for chunk in chunks if (chunk.prompt_index, chunk.index) == (1, 1)]
            output = results[1].outputs[1]
            assert "".join(chunk.text for chunk in own) == output.text
            assert [(c.token_id, c.logprobs) for c in own] == list(zip(output.token_ids, output.logprobs, strict=True))
            assert [chunk.finish_reason for chunk in own if chunk.finish_reason] == [output.finish_reason]


def test_threads_with_and_without_loops_each_get_their_own_answers(engine):
    prompts = [f"Prompt {number}" for number in range(40)]

    def work(prompt):
        return engine.generate(prompt, SHORT) if prompt[-1] in "02468" else asyncio.run(engine.agenerate(prompt, SHORT))

    with ThreadPoolExecutor(8) as threads:
        assert [result for (result,) in threads.map(work, prompts)] == engine.generate(prompts, SHORT)


async def test_a_closed_stream_and_a_cancelled_task_give_up_their_places(engine):
    """Either would otherwise hold the whole queue for millions of tokens."""
    with closing(engine.stream(["Hi"] * 500, ENDLESS)) as stream:
        next(stream)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(engine.agenerate(["Hi"] * 500, ENDLESS), 0.1)
    assert len((await engine.agenerate("Hi", SHORT))[0].outputs[0].token_ids) == 6


@pytest.mark.thorough(but=["gateway", "executor", "swap"])
@pytest.mark.parametrize("victim", [*Actor, "swap"])
def test_killing_an_actor_changes_no_answer(engine, victim):
    prompts, params = ["One", "Two", "Three"], SamplingParams(n=8, max_tokens=120, seed=9, ignore_eos=True, logprobs=1)
    calm, results, tokens = engine.generate(prompts, params), {}, 0
    before = rows(engine)[Actor.GATEWAY if victim == "swap" else victim]
    for tokens, chunk in enumerate(engine.stream(prompts, params), 1):
        if tokens == 20 and victim == "swap":
            ask(engine, Swap(Actor.GATEWAY), Done)
        elif tokens == 20:
            os.kill(before.pid, signal.SIGKILL)
        if chunk.result:
            results[chunk.prompt_index] = chunk.result
    assert (tokens, results) == (3 * 8 * 120, dict(enumerate(calm)))
    wait_until(lambda: rows(engine).get(before.actor, before).pid != before.pid, "a replacement")


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        ("", "empty"),
        ([], "empty"),
        ([5, 509], "outside the vocabulary"),
        ([1 << 70], "64 bits"),
        ([5] * 3000, "maximum context length"),
        (None, "text or a list"),
        (b"Hi", "bytes"),
        (1.5, "Expected"),
        ({"prompt": "Hi", "multi_modal_data": {"image": 1}}, "multi_modal_data"),
    ],
)
def test_a_bad_prompt_is_named_before_the_long_batch_ahead_of_it_runs(engine, bad, reason):
    with pytest.raises(InvalidRequestError, match=f"^Prompt 500: .*{reason}") as raised:
        engine.generate([*["Hi"] * 500, bad], ENDLESS)
    assert pickle.loads(pickle.dumps(raised.value)).prompt_index == 500


def test_a_bad_chat_or_call_says_what_is_wrong(engine):
    with pytest.raises(InvalidRequestError, match=r"Prompt 1: .*robot"):
        engine.chat([HELLO, [{"role": "robot", "content": "Hi"}]])
    with pytest.raises(InvalidRequestError, match=r"Prompt 0: .*colour"):
        engine.chat(HELLO, SamplingParams(structured_outputs={"json": {"type": "colour"}}))
    with pytest.raises(InvalidRequestError, match="2 prompts and 1 SamplingParams"):
        engine.generate(["a", "b"], [SHORT])
    with pytest.raises(InvalidRequestError, match="must be a SamplingParams"):
        engine.generate("a", {"max_tokens": 1})
    with pytest.raises(TypeError, match="'tool'"):
        engine.chat(HELLO, tool=TOOLS)
    changed = SamplingParams()
    changed.top_p = 2
    with pytest.raises(InvalidRequestError, match="top_p"):
        engine.stream("a", changed)


@pytest.mark.parametrize(
    "bad",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"max_tokens": 0},
        {"n": 129},
        {"logprobs": 21},
        {"seed": 1 << 64},
        {"stop": [3]},
        {"structured_outputs": {"regex": "a", "choise": ["a"]}},
        {"structured_outputs": {}},
    ],
    ids=str,
)
def test_a_bad_parameter_is_refused_at_once_by_name(bad):
    with pytest.raises(InvalidRequestError, match=next(iter(bad))):
        SamplingParams(**bad)


def test_a_misspelt_name_is_an_error(tiny_model):
    with pytest.raises(TypeError, match="temprature"):
        SamplingParams(temprature=0)
    with pytest.raises(AttributeError):
        SamplingParams().max_token = 1
    with pytest.raises(TypeError, match="Did you mean 'max_model_len'"):
        Engine(tiny_model, max_model_length=100)
    with pytest.raises(TypeError, match="no option 'port'"):
        Engine(tiny_model, port=0)
    with pytest.raises(TypeError, match="no option 'data_parallel_size'"):
        Engine(tiny_model, data_parallel_size=2)


def test_a_failed_start_raises_its_one_line(tiny_model, tmp_path):
    with pytest.raises(EngineError, match=r"^there is no folder \S+/gone$"):
        Engine(tmp_path / "gone")
    with pytest.raises(EngineError, match="max_num_seqs"):
        Engine(tiny_model, max_num_seqs=0)


def test_no_port_is_opened(engine):
    assert not [c for row in rows(engine).values() for c in psutil.Process(row.pid).net_connections("inet")]


def test_only_a_long_batch_shows_a_progress_bar(engine, capsys):
    def shown(**options):
        engine.generate(["a", "b"], SHORT, **options)
        return capsys.readouterr().err

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("greenroom.gateway.engine.progress._DELAY_S", 1e-6)
        assert "2/2" in shown()
        assert shown(use_tqdm=False) == ""
        patch.setattr("greenroom.gateway.engine.progress._DELAY_S", PATIENCE_S)
        assert shown() == ""
