"""Who owns which page: the prefix tree, leases, eviction and the lower tiers."""

from greenroom.actors.kv_manager.core import KvManager

__all__ = ["KvManager"]
