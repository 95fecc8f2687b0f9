"""Runs a decoder that has no family here by its own model code, with our matmul, attention and sampler under it.

Importing anything from this package imports transformers.
"""
