"""The actors. Each is a synchronous core that the shared runtime puts in a process. None imports another."""
