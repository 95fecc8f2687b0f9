"""What `/metrics` shows. No label holds anything that a client wrote, except the names of adapters in use."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest

from msgspec import Struct
from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from greenroom.messages.cast import Roster
from greenroom.messages.control import Listing
from greenroom.messages.model import PAGE_TOKENS
from greenroom.messages.plan import Plan
from greenroom.messages.requests import Load
from greenroom.messages.tiers import Tallies

_SECONDS = tuple(digits * 10.0**power for power in range(-3, 3) for digits in (1, 2.5, 5))

# Dashboards, autoscalers and inference gateways know these by vLLM's names.
_VLLM_NAMES = {
    "greenroom_sequences_running": "vllm:num_requests_running",
    "greenroom_sequences_waiting": "vllm:num_requests_waiting",
    "greenroom_kv_cache_usage_ratio": "vllm:kv_cache_usage_perc",
    "greenroom_preemptions": "vllm:num_preemptions",
    "greenroom_prompt_tokens": "vllm:prompt_tokens",
    "greenroom_output_tokens": "vllm:generation_tokens",
    "greenroom_prefix_cache_queried_tokens": "vllm:prefix_cache_queries",
    "greenroom_prefix_cache_hit_tokens": "vllm:prefix_cache_hits",
    "greenroom_time_to_first_token_seconds": "vllm:time_to_first_token_seconds",
    "greenroom_inter_token_seconds": "vllm:inter_token_latency_seconds",
    "greenroom_request_seconds": "vllm:e2e_request_latency_seconds",
    "greenroom_drafts": "vllm:spec_decode_num_drafts",
    "greenroom_drafted_tokens": "vllm:spec_decode_num_draft_tokens",
    "greenroom_accepted_tokens": "vllm:spec_decode_num_accepted_tokens",
    "greenroom_accepted_tokens_by_position": "vllm:spec_decode_num_accepted_tokens_per_pos",
}


class Totals(Struct):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    first_tokens: int = 0
    first_token_s: float = 0.0  # The sum of the waits for those, and below of the waits for all the others.
    between_tokens_s: float = 0.0


class Meter:
    """What the gateway counts of one model's requests. It lasts while the model's casts come and go."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = CollectorRegistry()
        self._first_token_s = self._histogram("time_to_first_token", "From a request's arrival to its first token.")
        self._between_tokens_s = self._histogram("inter_token", "From one token of a sequence to the next.")
        self._request_s = self._histogram("request", "From a request's arrival to its last token.")
        self._outcomes = Counter(
            "greenroom_requests", "Accepted requests that have ended.", ["outcome"], registry=self._registry
        )
        self.totals = Totals()

    def first_token(self, waited_s: float, prompt_tokens: int, cached_tokens: int) -> None:
        self._first_token_s.observe(waited_s)
        self.totals.prompt_tokens += prompt_tokens
        self.totals.cached_tokens += cached_tokens
        self.totals.first_tokens += 1
        self.totals.first_token_s += waited_s
        self.totals.output_tokens += 1

    def next_token(self, waited_s: float) -> None:
        self._between_tokens_s.observe(waited_s)
        self.totals.between_tokens_s += waited_s
        self.totals.output_tokens += 1

    def ended(self, outcome: str, seconds: float | None) -> None:
        self._outcomes.labels(outcome).inc()
        if seconds is not None:
            self._request_s.observe(seconds)

    def families(self) -> Iterator[Metric]:
        yield from self._registry.collect()
        for name, meaning, count in (
            ("prompt_tokens", "Tokens in the prompts of answered sequences.", self.totals.prompt_tokens),
            ("output_tokens", "Tokens generated.", self.totals.output_tokens),
            ("prefix_cache_queried_tokens", "Prompt tokens looked for in the cache.", self.totals.prompt_tokens),
            ("prefix_cache_hit_tokens", "Prompt tokens found in the cache.", self.totals.cached_tokens),
        ):
            yield CounterMetricFamily(f"greenroom_{name}", meaning, count)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"greenroom_{name}_seconds", meaning, buckets=_SECONDS, registry=self._registry)


class Readings:
    """What one cast's actors last said of themselves."""

    def __init__(self, plan: Plan, replica: int) -> None:
        self.plan = plan
        self.replica = replica
        self.load = Load()
        self.tallies = Tallies()
        self.roster = Roster()

    @property
    def cache_usage_ratio(self) -> float:
        load, plan = self.load, self.plan
        return max(load.used_pages / max(plan.kv_pages, 1), load.used_slots / max(plan.state_slots, 1))

    def families(self) -> Iterator[Metric]:
        load, plan = self.load, self.plan
        yield GaugeMetricFamily("greenroom_sequences_running", "Sequences that have a seat.", load.running)
        yield GaugeMetricFamily("greenroom_sequences_waiting", "Sequences in the queue.", load.waiting)
        meaning = "The share of pages that sequences hold, or of state slots if that is larger."
        yield GaugeMetricFamily("greenroom_kv_cache_usage_ratio", meaning, self.cache_usage_ratio)
        yield CounterMetricFamily("greenroom_preemptions", "Sequences that gave up their pages.", load.preemptions)
        meaning = "Tokens run through the model, less wrong drafts."
        yield CounterMetricFamily("greenroom_computed_tokens", meaning, load.computed_tokens)
        yield from self._speculation()
        yield from self._tier_readings()
        restarts = CounterMetricFamily("greenroom_actor_restarts", "Deaths of each actor.", labels=["actor"])
        for actor, count in {member.actor: member.restarts for member in self.roster.members}.items():
            restarts.add_metric([actor.value], count)
        yield restarts
        cache = {"block_size": str(PAGE_TOKENS), "num_gpu_blocks": str(plan.kv_pages), "enable_prefix_caching": "True"}
        yield _info("vllm:cache_config_info", "The KV cache's page size and page count.", cache, 1)
        adapters = {
            "max_lora": str(plan.adapter_slots),
            "running_lora_adapters": ",".join(load.running_adapters),
            "waiting_lora_adapters": ",".join(load.waiting_adapters),
        }
        yield _info("vllm:lora_requests_info", "Adapters in use, at the time that is its value.", adapters, time.time())

    def _speculation(self) -> Iterator[Metric]:
        counts = self.load.drafts
        yield CounterMetricFamily("greenroom_drafts", "Drafts that were verified.", counts.drafts)
        yield CounterMetricFamily("greenroom_drafted_tokens", "Tokens in those drafts.", counts.drafted_tokens)
        meaning = "Drafted tokens that the model picked too."
        yield CounterMetricFamily("greenroom_accepted_tokens", meaning, sum(counts.accepted_tokens))
        by_position = CounterMetricFamily("greenroom_accepted_tokens_by_position", meaning, labels=["position"])
        for position, count in zip_longest(range(self.plan.draft_tokens), counts.accepted_tokens, fillvalue=0):
            by_position.add_metric([str(position)], count)
        yield by_position

    def _tier_readings(self) -> Iterator[Metric]:
        for kind, name, meaning in (
            (GaugeMetricFamily, "capacity_bytes", "The size of each tier of the prefix cache."),
            (GaugeMetricFamily, "used_bytes", "What it holds."),
            (CounterMetricFamily, "written_bytes", "Pages copied down to it, or lent to a peer."),
            (CounterMetricFamily, "read_bytes", "Pages that have returned from it to the device."),
            (CounterMetricFamily, "faults", "Its failed copies, damaged pages and waits that were given up."),
        ):
            family = kind(f"greenroom_kv_tier_{name}", meaning, labels=["tier"])
            for tally in self.tallies.tiers:
                family.add_metric([tally.tier], getattr(tally, name))
            yield family


class Page(Collector):
    def __init__(self, listings: Mapping[str, Listing], meters: Mapping[str, Meter], casts: Sequence[Readings]) -> None:
        self._families: dict[str, Metric] = {}
        for name, listing in listings.items():
            self._add(name, meters[name].families())
            self._add(name, _standing(listing))
        replicated = {cast.plan.served_name for cast in casts if cast.replica}
        for cast in casts:
            if (name := cast.plan.served_name) in replicated:
                role = {"role": cast.plan.tiering.role} if cast.plan.tiering.role else {}
                self._add(name, (*cast.families(), _fitness(cast.roster)), engine=str(cast.replica), **role)
            else:
                self._add(name, cast.families())

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterable[Metric]:
        return self._families.values()

    def _add(self, model: str, families: Iterable[Metric], **more_labels: str) -> None:
        for family in families:
            for name in filter(None, (family.name, _VLLM_NAMES.get(family.name))):
                merged = self._families.setdefault(name, Metric(name, family.documentation, family.type))
                for sample in family.samples:
                    labels = {"model_name": model, **more_labels, **sample.labels}
                    merged.add_sample(name + sample.name.removeprefix(family.name), labels, sample.value)


def _standing(listing: Listing) -> Iterator[Metric]:
    yield GaugeMetricFamily("greenroom_model_loaded", "1 while the model is loaded.", listing.status == "loaded")
    meaning = "0 while it is starting, can't be loaded or keeps crashing."
    yield GaugeMetricFamily("greenroom_model_healthy", meaning, listing.problem is None)


def _fitness(roster: Roster) -> Metric:
    meaning = "0 while the replica keeps crashing, or is starting again after all its processes were lost."
    return GaugeMetricFamily("greenroom_replica_healthy", meaning, not (roster.problem or roster.stalled))


def _info(name: str, meaning: str, labels: dict[str, str], value: float) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family
