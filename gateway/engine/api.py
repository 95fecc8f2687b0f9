"""`greenroom.Engine`."""

import asyncio
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self, TypedDict, TypeVar, Unpack

from greenroom.actors.runtime.store import Store
from greenroom.gateway.catalog import Catalog
from greenroom.gateway.engine.call import Call, Params
from greenroom.gateway.engine.courier import Courier, Post
from greenroom.gateway.engine.documents import check_keywords
from greenroom.gateway.engine.errors import EngineError
from greenroom.gateway.engine.options import private_options
from greenroom.gateway.engine.outputs import (
    Chunk,
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    RerankResult,
    ScoringOutput,
)
from greenroom.gateway.engine.pooling import OneOrMany, PoolingCall, PoolingCalls, PoolingOptions, Result
from greenroom.gateway.engine.private import PrivateServer
from greenroom.gateway.engine.progress import progress_bar
from greenroom.gateway.engine.prompts import (
    Conversations,
    Prompts,
    each_conversation,
    each_prompt,
    read_conversation,
    read_prompt,
)
from greenroom.gateway.media.intake import Intake
from greenroom.messages.requests import Request

_GATEWAY = "greenroom.gateway.engine.relay:RelayGateway"

_Item = TypeVar("_Item", covariant=True)


class _AnyCall(Protocol[_Item]):
    requests: list[Request]
    unfinished: int

    def take(self, post: Post) -> Iterator[_Item]: ...


class ChatOptions(TypedDict, total=False):
    """As in a request to `/v1/chat/completions`."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    add_generation_prompt: bool
    continue_final_message: bool
    chat_template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None


class Engine:
    """A model, served to this program alone. Any thread or event loop may use it, and calls are batched together.

    `options` are the flags of `greenroom serve` that don't concern HTTP, such as `max_model_len=4096`. Raises
    EngineError if the model can't be started. A call that fails, or is interrupted, cancels all of its prompts.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        chosen = private_options(model, options)
        server = PrivateServer(chosen, _GATEWAY)
        self.fingerprint = server.plan.fingerprint  # Engines and servers with the same one give the same answers.
        self.max_model_len = server.plan.context_tokens
        self._owner_pid = os.getpid()
        store = Store(Path(server.socket_path).parent)
        self._catalog = Catalog(server.plan, chosen, store)
        self._pooling = PoolingCalls(server.plan.model, self._catalog)
        self._courier = Courier(server.socket_path, chosen.max_num_queued_reqs, Intake(server.plan, chosen, store))
        self._finalizer = weakref.finalize(self, _close, server, self._courier, self._owner_pid)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the engine's processes. Calls that are still open raise EngineError."""
        self._finalizer()

    def generate(
        self, prompts: Prompts, sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """Continue one prompt or many, each a text or token ids. There is a result for each, in order."""
        return self._results(self._completion(prompts, sampling_params), use_tqdm)

    def chat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answer one conversation or many, each a list of OpenAI messages. There is a result for each, in order."""
        return self._results(self._chat(messages, sampling_params, options), use_tqdm)

    def stream(self, prompts: Prompts, sampling_params: Params = None) -> Generator[Chunk, None, None]:
        """Like `generate`, a token at a time. Closing the generator cancels the rest."""
        return self._chunks(self._completion(prompts, sampling_params))

    def stream_chat(
        self, messages: Conversations, sampling_params: Params = None, **options: Unpack[ChatOptions]
    ) -> Generator[Chunk, None, None]:
        """Like `chat`, a token at a time. Closing the generator cancels the rest."""
        return self._chunks(self._chat(messages, sampling_params, options))

    def embed(
        self, prompts: Prompts, *, use_tqdm: bool = True, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """A vector for one prompt or many, each a text or token ids. There is a result for each, in order."""
        return self._pooled(self._pooling.embed(prompts, options), use_tqdm)

    def classify(
        self, prompts: Prompts | Iterable[Sequence[str]], *, use_tqdm: bool = True, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Like `embed`, with the probability of each class. In a list, a prompt may also be a pair of texts."""
        return self._pooled(self._pooling.classify(prompts, options), use_tqdm)

    def score(
        self, queries: OneOrMany, documents: OneOrMany, *, use_tqdm: bool = True, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Score each document against one query, or against its own. There is a result for each, in order."""
        return self._pooled(self._pooling.score(queries, documents, options), use_tqdm)

    def rerank(
        self,
        query: str,
        documents: OneOrMany,
        *,
        top_n: int | None = None,
        use_tqdm: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[RerankResult]:
        """The documents by their score, best first."""
        return self._pooled(self._pooling.rerank(query, documents, top_n, options), use_tqdm)

    async def agenerate(
        self, prompts: Prompts, sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """`generate`, for asyncio."""
        return await self._aresults(self._completion(prompts, sampling_params), use_tqdm)

    async def achat(
        self,
        messages: Conversations,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """`chat`, for asyncio."""
        return await self._aresults(self._chat(messages, sampling_params, options), use_tqdm)

    def astream(self, prompts: Prompts, sampling_params: Params = None) -> AsyncGenerator[Chunk, None]:
        """`stream`, for `async for`."""
        return self._achunks(self._completion(prompts, sampling_params))

    def astream_chat(
        self, messages: Conversations, sampling_params: Params = None, **options: Unpack[ChatOptions]
    ) -> AsyncGenerator[Chunk, None]:
        """`stream_chat`, for `async for`."""
        return self._achunks(self._chat(messages, sampling_params, options))

    async def aembed(
        self, prompts: Prompts, *, use_tqdm: bool = True, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """`embed`, for asyncio."""
        return await self._apooled(self._pooling.embed(prompts, options), use_tqdm)

    async def aclassify(
        self, prompts: Prompts | Iterable[Sequence[str]], *, use_tqdm: bool = True, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """`classify`, for asyncio."""
        return await self._apooled(self._pooling.classify(prompts, options), use_tqdm)

    async def ascore(
        self, queries: OneOrMany, documents: OneOrMany, *, use_tqdm: bool = True, **options: Unpack[PoolingOptions]
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """`score`, for asyncio."""
        return await self._apooled(self._pooling.score(queries, documents, options), use_tqdm)

    async def arerank(
        self,
        query: str,
        documents: OneOrMany,
        *,
        top_n: int | None = None,
        use_tqdm: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[RerankResult]:
        """`rerank`, for asyncio."""
        return await self._apooled(self._pooling.rerank(query, documents, top_n, options), use_tqdm)

    def _completion(self, prompts: Prompts, params: Params) -> Call:
        return Call(each_prompt(prompts), read_prompt, params, self._catalog)

    def _chat(self, messages: Conversations, params: Params, options: ChatOptions) -> Call:
        check_keywords("A chat", options, ChatOptions)
        return Call(each_conversation(messages), partial(read_conversation, options), params, self._catalog)

    def _results(self, call: Call, use_tqdm: bool) -> list[RequestOutput]:
        with _collecting(call, use_tqdm) as (collect, results), closing(self._chunks(call)) as chunks:
            for chunk in chunks:
                collect(chunk)
        return results

    async def _aresults(self, call: Call, use_tqdm: bool) -> list[RequestOutput]:
        with _collecting(call, use_tqdm) as (collect, results):
            async with aclosing(self._achunks(call)) as chunks:
                async for chunk in chunks:
                    collect(chunk)
        return results

    def _pooled(self, call: PoolingCall[Result], use_tqdm: bool) -> list[Result]:
        with progress_bar(call.unfinished, "input", shown=use_tqdm) as bar, closing(self._chunks(call)) as finished:
            for _ in finished:
                bar.update()
        return call.results()

    async def _apooled(self, call: PoolingCall[Result], use_tqdm: bool) -> list[Result]:
        with progress_bar(call.unfinished, "input", shown=use_tqdm) as bar:
            async with aclosing(self._achunks(call)) as finished:
                async for _ in finished:
                    bar.update()
        return call.results()

    def _chunks(self, call: _AnyCall[_Item]) -> Generator[_Item, None, None]:
        self._check_owner()
        inbox: queue.SimpleQueue[Post] = queue.SimpleQueue()
        with self._courier.ask(call.requests, inbox.put):
            while call.unfinished:
                yield from call.take(inbox.get())

    async def _achunks(self, call: _AnyCall[_Item]) -> AsyncGenerator[_Item, None]:
        self._check_owner()
        inbox: asyncio.Queue[Post] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(post: Post) -> None:
            with suppress(RuntimeError):  # The caller's loop has closed.
                loop.call_soon_threadsafe(inbox.put_nowait, post)

        with self._courier.ask(call.requests, deliver):
            while call.unfinished:
                for chunk in call.take(await inbox.get()):
                    yield chunk

    def _check_owner(self) -> None:
        if os.getpid() != self._owner_pid:
            raise EngineError("An engine can't be used in a fork of the process that made it. Use threads.")


@contextmanager
def _collecting(call: Call, shown: bool) -> Iterator[tuple[Callable[[Chunk], None], list[RequestOutput]]]:
    """The list is filled, in the prompts' order, when the block ends."""
    by_index: dict[int, RequestOutput] = {}
    results: list[RequestOutput] = []
    with progress_bar(call.prompts, "prompt", shown=shown and call.prompts > 1) as bar:

        def collect(chunk: Chunk) -> None:
            if chunk.result:
                by_index[chunk.prompt_index] = chunk.result
            bar.update(chunk.result is not None)

        yield collect, results
    results += (by_index[index] for index in range(call.prompts))


def _close(server: PrivateServer, courier: Courier, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # A fork that exits leaves its parent's engine alone.
        courier.expect_the_end()
        server.close()
        courier.join()
