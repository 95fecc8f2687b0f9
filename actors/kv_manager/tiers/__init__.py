"""The prefix cache's tiers below the device: host memory, and a disk folder.

All but `porter` is part of the KV manager's core. It gives orders and hears answers, and never sees a page's bytes.
"""

from greenroom.actors.kv_manager.tiers.porter import Porter
from greenroom.actors.kv_manager.tiers.tiers import Tiers, TiersState

__all__ = ["Porter", "Tiers", "TiersState"]
