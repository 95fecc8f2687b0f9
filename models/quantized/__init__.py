"""Checkpoints that are already quantized. A format says which tensors hold a matrix, and all are unpacked alike."""
