"""Start-up as the operator sees it."""

import json
import os
import shlex
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from greenroom.actors.runtime import cache_sizes
from greenroom.actors.runtime.outlet import Outlet
from greenroom.actors.runtime.planning import size
from greenroom.messages.config import KEY_VARIABLES, Options
from greenroom.messages.control import Bill, Listing, Loaded, Loading
from greenroom.messages.plan import Plan

_STDOUT_FD = 1


class Terminal:
    def __init__(self, models: Sequence[Options]) -> None:
        self._keyed = models[0].api_key or models[0].api_key_file or any(map(os.getenv, KEY_VARIABLES))
        self._write = Outlet(_STDOUT_FD).write
        self._alone = len(models) == 1
        self._started_s = time.monotonic()
        self._shown_percents: Counter[str] = Counter()
        self._plans: dict[str, Plan] = {}
        for options in models:
            line = (
                f"Listing {options.model}, to load on first use" if options.lazy_load else f"Starting {options.model}"
            )
            replicas = options.data_parallel_size
            line += " on Ray" * bool(options.ray_address)
            self._write(line + f", in {replicas} replicas with these sizes each" * (replicas > 1) + "\n")

    def loading(self, model: str, news: Loading | Loaded) -> None:
        if isinstance(news, Loading):
            self._show_progress(model, int(news.share * 100))
            if news.note:
                self._say(model, news.note)
            return
        self._show_progress(model, 100)
        self._plans[model] = plan = news.plan
        info = plan.model
        room = cache_sizes.describe(info, plan.context_tokens, *plan.pool_sizes)
        threads = f"{plan.threads} threads, " if plan.device == "cpu" else ""
        ranks = f" in {plan.layout.cast_ranks} ranks" if plan.layout.cast_ranks > 1 else ""
        self._say(model, f"Weights: {size(info.weight_bytes)} of {info.dtype}{ranks}; {threads}{info.kernel_path}")
        self._say(model, f"KV cache: up to {size(info.cache_bytes(*plan.pool_sizes))}, {room}")

    def ready(self, url: str, bill: Bill) -> None:
        key = ' -H "Authorization: Bearer $KEY"' if self._keyed else ""
        sound = [one for one in bill.listings if one.name in self._plans and not one.problem]
        examples = [_example(url, one, self._plans[one.name], key) for one in sound] or [f"curl {url}/v1/models{key}"]
        news = f"Ready in {time.monotonic() - self._started_s:.1f} s at {url}. Open that in a browser, or try:"
        self._write("\n\n".join([news, *examples]) + "\n")

    def _say(self, model: str, line: str, end: str = "\n") -> None:
        self._write((line if self._alone else f"{model}: {line}") + end)

    def _show_progress(self, model: str, percent: int) -> None:
        redraws = self._alone and os.isatty(_STDOUT_FD)  # A log file gets a line for each quarter.
        percent -= 0 if redraws else percent % 25
        if percent > self._shown_percents[model]:
            self._shown_percents[model] = percent
            self._say(model, f"Loading weights: {percent}%", end="\r" if redraws and percent < 100 else "\n")


def _example(url: str, listing: Listing, plan: Plan, key: str) -> str:
    body: dict[str, Any]
    match plan.model.task:
        case "generate":
            messages = [{"role": "user", "content": "Tell me a joke."}]
            path, body = "/v1/chat/completions", {"messages": messages, "max_tokens": min(64, plan.context_tokens // 4)}
        case "embed":
            path, body = "/v1/embeddings", {"input": "A short text."}
        case "classify" if listing.reranks:
            path, body = "/v1/rerank", {"query": "Who barks?", "documents": ["A cat.", "A dog."]}
        case "classify":
            path, body = "/classify", {"input": "A short text."}
        case "transcribe":
            name = shlex.quote(f"model={plan.served_name}")
            return f"curl {url}/v1/audio/transcriptions{key} -F {name} -F file=@speech.wav"
    data = shlex.quote(json.dumps({"model": plan.served_name, **body}))
    return f"curl {url}{path} -H 'Content-Type: application/json'{key} -d {data}"
