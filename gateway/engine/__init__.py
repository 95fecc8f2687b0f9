"""The Python API: the same actors in processes of their own, with no HTTP."""
