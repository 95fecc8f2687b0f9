"""The forward pass and sampling, on one device."""

from greenroom.actors.executor.core import Executor

__all__ = ["Executor"]
