"""Who makes a model's jobs, for each task."""

import pkgutil
from collections.abc import Sequence
from typing import Protocol

from greenroom.actors.tokenizer.jobs import Encoder
from greenroom.messages.model import Task
from greenroom.messages.plan import Plan
from greenroom.messages.requests import Encoded, Request
from greenroom.models.generation import GenerationDefaults
from greenroom.models.processors.processor import Prepared
from greenroom.models.vocabulary import Vocabulary

_MAKERS: dict[Task, str] = {
    "generate": "jobs:JobMaker",
    "embed": "pooling:PoolingJobMaker",
    "classify": "pooling:PoolingJobMaker",
    "transcribe": "speech:SpeechJobMaker",
}


class Maker(Protocol):
    def encode(self, request: Request, media: Sequence[Prepared] = ()) -> Encoded:
        """`media` are the prompt's, in order. Raises `Unrunnable` for what the model can't run."""


def find_maker(plan: Plan, encoder: Encoder, vocabulary: Vocabulary, defaults: GenerationDefaults) -> Maker:
    maker: Maker = pkgutil.resolve_name(f"{__package__}.{_MAKERS[plan.model.task]}")(
        plan, encoder, vocabulary, defaults
    )
    return maker
