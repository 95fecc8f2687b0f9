"""A GPU as a device: its memory, and the Triton kernels on it."""
