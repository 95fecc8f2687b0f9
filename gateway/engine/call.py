"""One call of an Engine's method, with no I/O: its requests go out, and their messages become chunks and results."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import msgspec

from greenroom.gateway.blocks import by_kind
from greenroom.gateway.catalog import Catalog
from greenroom.gateway.draws import derived_id, seed_or_drawn
from greenroom.gateway.engine.courier import Post
from greenroom.gateway.engine.errors import EngineError, InvalidRequestError, error_of, refusing
from greenroom.gateway.engine.outputs import Chunk, CompletionOutput, Logprob, RequestOutput, ToolCall
from greenroom.gateway.engine.params import EngineOrder, SamplingParams
from greenroom.gateway.logprobs import by_token_id
from greenroom.messages.prompts import Prompt, Settings, Text
from greenroom.messages.requests import Delta, Encoded, Failed, Request, Scoring

Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass
class _Progress:
    """One prompt's answers so far."""

    index: int
    n: int
    prompt_ids: tuple[int, ...] = ()
    deltas: dict[int, list[Delta]] = field(default_factory=dict)
    outputs: dict[int, CompletionOutput] = field(default_factory=dict)


class Call:
    def __init__(self, given: Sequence[Any], read: Callable[[Any], Prompt], params: Params, catalog: Catalog) -> None:
        self.prompts = self.unfinished = len(given)
        self.requests: list[Request] = []
        self._progress: list[_Progress] = []  # For each request.
        now_ns = time.time_ns()
        orders: dict[int, tuple[EngineOrder, Settings]] = {}
        for index, (one, own) in enumerate(zip(given, _one_each(params, len(given)), strict=True)):
            with refusing(index):
                prompt = read(one)
                if id(own) not in orders:
                    order = EngineOrder.of(own)
                    settings = msgspec.structs.replace(order.settings(), adapter=catalog.find(order.model))
                    orders[id(own)] = order, settings
            order, settings = orders[id(own)]
            seed = seed_or_drawn(order.seed)
            self.requests += [
                Request("", prompt, settings, seed, choice, now_ns // 10**9, now_ns + index)
                for choice in range(order.n)
            ]
            self._progress += [_Progress(index, order.n)] * order.n

    def take(self, post: Post) -> Iterator[Chunk]:
        if isinstance(post, EngineError):
            raise post
        for place, message in post:
            progress = self._progress[place]
            match message:
                case Encoded() if message.job:
                    progress.prompt_ids = message.job.prompt_ids
                case Delta():
                    yield self._chunk(self.requests[place], progress, message)
                case Failed():
                    raise error_of(message, progress.index)

    def _chunk(self, request: Request, progress: _Progress, delta: Delta) -> Chunk:
        progress.deltas.setdefault(request.choice, []).append(delta)
        said = by_kind([delta])
        chunk = Chunk(
            prompt_index=progress.index,
            index=request.choice,
            token_id=delta.token,
            text=said.text,
            reasoning=said.thought,
            logprobs=_logprobs(delta.scoring) if delta.scoring else None,
            finish_reason=None,
            result=None,
        )
        if not delta.finish_reason:
            return chunk
        progress.outputs[request.choice] = output = _output(request, progress, delta.finish_reason)
        whole = len(progress.outputs) == progress.n
        self.unfinished -= whole
        return replace(chunk, finish_reason=output.finish_reason, result=_result(request, progress) if whole else None)


def _one_each(params: Params, prompts: int) -> Sequence[SamplingParams]:
    if params is None or isinstance(params, SamplingParams):
        return [params or SamplingParams()] * prompts
    if not isinstance(params, Sequence) or not all(isinstance(one, SamplingParams) for one in params):
        raise InvalidRequestError("`sampling_params` must be a SamplingParams, or a list of them.")
    if len(params) != prompts:
        raise InvalidRequestError(f"There are {prompts} prompts and {len(params)} SamplingParams.")
    return list(params)


def _output(request: Request, progress: _Progress, reason: Literal["stop", "length"]) -> CompletionOutput:
    deltas = progress.deltas[request.choice]
    said = by_kind(deltas)
    scorings = [delta.scoring for delta in deltas if delta.scoring]
    answer = request.seed, request.choice, progress.prompt_ids  # So each turn of a conversation has other ids.
    calls = [
        ToolCall(id=derived_id("call", *answer, call.number), name=call.name or "", arguments=call.arguments)
        for call in said.calls
    ]
    return CompletionOutput(
        index=request.choice,
        text=said.text,
        reasoning=said.thought,
        tool_calls=calls,
        token_ids=[delta.token for delta in deltas],
        logprobs=list(map(_logprobs, scorings)) if scorings else None,
        cumulative_logprob=sum(scoring.chosen.logprob for scoring in scorings) if scorings else None,
        finish_reason="tool_calls" if calls and reason == "stop" else reason,
        stop_reason=deltas[-1].stop_reason,
    )


def _result(request: Request, progress: _Progress) -> RequestOutput:
    first = progress.deltas[0][0]
    scored = request.settings and request.settings.prompt_logprobs is not None
    result = RequestOutput(
        prompt=request.prompt.text if isinstance(request.prompt, Text) else None,
        prompt_token_ids=list(progress.prompt_ids),
        prompt_logprobs=[None, *map(_logprobs, first.prompt_scorings)] if scored else None,
        outputs=[progress.outputs[choice] for choice in range(progress.n)],
        seed=request.seed,
        num_cached_tokens=first.cached_tokens,
    )
    progress.prompt_ids, progress.deltas, progress.outputs = (), {}, {}  # A long stream must not keep them all.
    return result


def _logprobs(scoring: Scoring) -> dict[int, Logprob]:
    return {token: Logprob(**entry) for token, entry in by_token_id(scoring).items()}
