"""What a request's span says, by OpenTelemetry's conventions for generative AI. None of it is a client's own text."""

from collections.abc import Sequence

from opentelemetry.util.types import AttributeValue

from greenroom.gateway.answer import Answer
from greenroom.messages.plan import Plan
from greenroom.messages.prompts import Chat
from greenroom.messages.requests import Request

_OPERATIONS = {"generate": "text_completion", "embed": "embeddings", "classify": "classify", "transcribe": "transcribe"}


def operation(plan: Plan, request: Request) -> str:
    if request.settings is None:
        return "tokenize"
    is_chat = isinstance(request.prompt, Chat) and plan.model.task == "generate"
    return "chat" if is_chat else _OPERATIONS[plan.model.task]


def about_requests(plan: Plan, requests: Sequence[Request]) -> dict[str, AttributeValue]:
    first = requests[0]
    adapter = first.settings.adapter if first.settings else None
    return {
        "gen_ai.operation.name": operation(plan, first),
        "gen_ai.provider.name": "greenroom",
        "gen_ai.request.model": adapter.name if adapter else plan.served_name,
        "gen_ai.request.choice.count": requests[-1].choice + 1,
        "gen_ai.request.seed": first.seed,
        "gen_ai.response.id": first.id,
        "gen_ai.response.model": plan.served_name,
        "greenroom.sequences": len(requests),
        "greenroom.fingerprint": plan.fingerprint,
    }


def about_answer(plan: Plan, requests: Sequence[Request], answer: Answer) -> dict[str, AttributeValue]:
    """As in a reply's usage, the choices of one prompt count it once."""
    prompts, unseen = [index for index in answer.jobs if not requests[index].choice], plan.model.source_tokens
    about: dict[str, AttributeValue] = {
        "gen_ai.usage.input_tokens": sum(len(answer.jobs[index].prompt_ids) - unseen for index in prompts),
        "gen_ai.usage.cache_read.input_tokens": sum(max(0, answer.cached_tokens[index] - unseen) for index in prompts),
    }
    if (job := answer.jobs.get(0)) and not plan.model.pooler:
        about |= {
            "gen_ai.usage.output_tokens": answer.output_tokens,
            "gen_ai.request.max_tokens": job.stopping.max_tokens,
            "gen_ai.request.temperature": job.sampling.temperature,
            "gen_ai.request.top_p": job.sampling.top_p,
        }
    return about
