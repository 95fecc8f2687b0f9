"""The I/O that carries pages from a replica that prefills to one that decodes, and the transports that it uses."""

from greenroom.actors.kv_manager.ferry.ferry import Ferry

__all__ = ["Ferry"]
