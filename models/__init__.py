"""Checkpoints, tokenizers and model families. Importing this package does not import torch."""
