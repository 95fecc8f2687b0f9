"""A pooling model with no actors: the tokenizer's job maker, and a runner."""

from itertools import count, islice

import numpy as np

from greenroom.actors.runtime.planning import Hardware, make_plan
from greenroom.actors.tokenizer.pooling import PoolingJobMaker
from greenroom.messages.config import Options
from greenroom.messages.model import pages_for
from greenroom.messages.pooling import Passage
from greenroom.messages.prompts import Settings
from greenroom.messages.requests import Request
from greenroom.models.generation import GenerationDefaults
from greenroom.models.runner import Chunk
from greenroom.models.tokenizer import TextEncoder
from greenroom.models.vocabulary import load_vocabulary
from tests.models.arena import Arena


class Rig(Arena):
    def __init__(self, folder, **options):
        super().__init__(folder, pages=128, **options)
        self.fill_kv_with_nan()
        plan = make_plan(Options(), folder, self.info, "", Hardware(1, 1 << 34))
        self._maker = PoolingJobMaker(plan, TextEncoder(folder), load_vocabulary(folder), GenerationDefaults())

    def job(self, passage, truncation=None):
        passage = passage if isinstance(passage, Passage) else Passage(passage)
        return self._maker.encode(Request("", passage, Settings(truncate_prompt_tokens=truncation))).job

    def chunks(self, passages, truncation=None):
        pages, chunks = count(), []
        for slot, job in enumerate(self.job(passage, truncation) for passage in passages):
            size = pages_for(len(job.prompt_ids))
            tables = [[slot] * 2 if x.kind == "recurrent" else [*islice(pages, size)] for x in self.info.cache_groups]
            chunks.append(Chunk(job.prompt_ids, 0, tables, job.sampling, spans=job.spans))
        return chunks

    def run(self, chunks, threads=1):
        tokens = max(16, sum(len(chunk.tokens) for chunk in chunks))
        return self.runner(max_model_len=self.info.context_tokens, max_step_tokens=tokens, threads=threads).run(chunks)

    def vectors(self, passages, truncation=None, threads=1):
        """Of one step."""
        picks = self.run(self.chunks(passages, truncation), threads)
        return np.stack([np.frombuffer(pick.vector, np.float32) for pick in picks])


def vectors(folder, passages, truncation=None, **options):
    with Rig(folder, **options) as rig:
        return rig.vectors(passages, truncation)
