"""Who owns which page: the prefix tree, leases and eviction."""

from greenroom.actors.kv_manager.core import KvManager

__all__ = ["KvManager"]
