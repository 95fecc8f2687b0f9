"""Embeddings, scores and classes over HTTP."""
