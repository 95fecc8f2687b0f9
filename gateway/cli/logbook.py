"""Start-up as a log collector sees it, with `--log-format json`."""

import time
from collections import Counter
from collections.abc import Sequence

import structlog

from greenroom.actors.runtime.logs import switch_to_json
from greenroom.messages.config import Options
from greenroom.messages.control import Bill, Loaded, Loading

log = structlog.get_logger()


class Logbook:
    def __init__(self, models: Sequence[Options]) -> None:
        switch_to_json(models[0].log_level)
        self._started_s = time.monotonic()
        self._told_percents: Counter[str] = Counter()
        for options in models:
            log.info("starting", model=options.name, replicas=options.data_parallel_size, lazy=options.lazy_load)

    def loading(self, model: str, news: Loading | Loaded) -> None:
        if isinstance(news, Loaded):
            plan, info = news.plan, news.plan.model
            log.info(
                "planned",
                model=model,
                weight_bytes=info.weight_bytes,
                dtype=info.dtype,
                cache_bytes=plan.cache_bytes,
                max_model_len=plan.max_model_len,
                threads=plan.threads,
                kernel_path=info.kernel_path,
                fingerprint=plan.fingerprint,
            )
        elif news.note:
            log.info("loading", model=model, note=news.note)
        elif (percent := int(news.share * 4) * 25) > self._told_percents[model]:
            self._told_percents[model] = percent
            log.info("loading", model=model, percent=percent)

    def ready(self, url: str, bill: Bill) -> None:
        log.info("ready", url=url, seconds=round(time.monotonic() - self._started_s, 1))
