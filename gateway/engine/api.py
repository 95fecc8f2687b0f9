"""`greenroom.Engine`."""

import asyncio
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import aclosing, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from greenroom.actors.runtime.store import Store
from greenroom.gateway.catalog import Catalog
from greenroom.gateway.engine.call import Call, Params
from greenroom.gateway.engine.courier import Courier, Post
from greenroom.gateway.engine.errors import EngineError
from greenroom.gateway.engine.options import private_options
from greenroom.gateway.engine.outputs import Chunk, RequestOutput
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

_GATEWAY = "greenroom.gateway.engine.relay:RelayGateway"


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
        self._catalog = Catalog(server.plan, chosen, Store(Path(server.socket_path).parent))
        self._courier = Courier(server.socket_path, chosen.max_num_queued_reqs)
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

    def _completion(self, prompts: Prompts, params: Params) -> Call:
        return Call(each_prompt(prompts), read_prompt, params, self._catalog)

    def _chat(self, messages: Conversations, params: Params, options: ChatOptions) -> Call:
        for name in options.keys() - ChatOptions.__optional_keys__:
            raise TypeError(f"A chat has no option {name!r}. It has {', '.join(ChatOptions.__annotations__)}.")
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

    def _chunks(self, call: Call) -> Generator[Chunk, None, None]:
        self._check_owner()
        inbox: queue.SimpleQueue[Post] = queue.SimpleQueue()
        with self._courier.ask(call.requests, inbox.put):
            while call.unfinished:
                yield from call.take(inbox.get())

    async def _achunks(self, call: Call) -> AsyncGenerator[Chunk, None]:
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
