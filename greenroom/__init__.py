"""Greenroom: an LLM serving engine that gives the same tokens under any load and loses no stream."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "Chunk",
    "ClassificationOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "Engine",
    "EngineError",
    "InvalidRequestError",
    "Logprob",
    "PoolingRequestOutput",
    "RequestOutput",
    "RerankResult",
    "SamplingParams",
    "ScoringOutput",
    "ToolCall",
]

if TYPE_CHECKING:
    from greenroom.gateway.engine.api import Engine
    from greenroom.gateway.engine.errors import EngineError, InvalidRequestError
    from greenroom.gateway.engine.outputs import (
        Chunk,
        ClassificationOutput,
        CompletionOutput,
        EmbeddingOutput,
        Logprob,
        PoolingRequestOutput,
        RequestOutput,
        RerankResult,
        ScoringOutput,
        ToolCall,
    )
    from greenroom.gateway.engine.params import SamplingParams
else:
    # Every actor imports this package, and none of them needs the API.
    def __getattr__(name: str) -> object:
        for home in ("errors", "outputs", "params", "api") if name in __all__ else ():
            if found := getattr(import_module(f"greenroom.gateway.engine.{home}"), name, None):
                return found
        raise AttributeError(f"module 'greenroom' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
