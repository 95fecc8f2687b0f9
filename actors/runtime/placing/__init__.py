"""Replicas on a Ray cluster. Ray runs in processes of its own, a front's agent and each replica's host."""
