"""Greenroom: an LLM serving engine that gives the same tokens under any load and loses no stream."""

__version__ = "0.1.0"
