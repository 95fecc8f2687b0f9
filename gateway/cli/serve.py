"""`greenroom serve`."""

import json
import os
import shlex
import sys
import time
from typing import Any

from greenroom.actors.runtime import cache_sizes
from greenroom.actors.runtime.planning import size
from greenroom.actors.runtime.supervisor.main import supervise
from greenroom.gateway.cli.flags import signature, to_options
from greenroom.messages.config import KEY_VARIABLES, Options, Plan
from greenroom.messages.control import Loaded, Loading


def serve(**values: Any) -> None:
    """Serve a model behind the OpenAI API."""
    options = to_options(values)
    supervise(options, Terminal(options))


serve.__signature__ = signature()  # type: ignore[attr-defined]


class Terminal:
    """Start-up as the operator sees it."""

    def __init__(self, options: Options) -> None:
        self._keyed = options.api_key or options.api_key_file or any(map(os.getenv, KEY_VARIABLES))
        self._started_s = time.monotonic()
        self._shown_percent = 0
        self._plan: Plan | None = None
        print(f"Starting {options.model}", flush=True)

    def loading(self, news: Loading | Loaded) -> None:
        if isinstance(news, Loading):
            self._show_progress(int(news.share * 100))
            if news.note:
                print(news.note, flush=True)
            return
        self._show_progress(100)
        self._plan = plan = news.plan
        model = plan.model
        room = cache_sizes.describe(model, plan.context_tokens, *plan.pool_sizes)
        threads = f"{plan.threads} threads, " if plan.device == "cpu" else ""
        print(f"Weights: {size(model.weight_bytes)} of {model.dtype}; {threads}{model.kernel_path}")
        print(f"KV cache: up to {size(model.cache_bytes(*plan.pool_sizes))}, {room}", flush=True)

    def ready(self, url: str) -> None:
        assert self._plan
        messages = [{"role": "user", "content": "Tell me a joke."}]
        body = json.dumps({"model": self._plan.served_name, "messages": messages, "max_tokens": self._example_tokens()})
        print(f"Ready in {time.monotonic() - self._started_s:.1f} s at {url}. Try:\n")
        headers = "-H 'Content-Type: application/json'" + (' -H "Authorization: Bearer $KEY"' if self._keyed else "")
        print(f"curl {url}/v1/chat/completions {headers} -d {shlex.quote(body)}", flush=True)

    def _example_tokens(self) -> int:
        assert self._plan
        return min(64, self._plan.context_tokens // 4)

    def _show_progress(self, percent: int) -> None:
        redraws = sys.stdout.isatty()  # A log file gets a line for each quarter.
        percent -= 0 if redraws else percent % 25
        if percent > self._shown_percent:
            self._shown_percent = percent
            print(f"Loading weights: {percent}%", end="\r" if redraws and percent < 100 else "\n", flush=True)
