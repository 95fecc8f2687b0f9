"""A mirror that is built only from the KV events, held against the prefix tree after every turn of a storm."""

from collections import Counter

from greenroom.actors.kv_manager import KvManager
from greenroom.actors.kv_manager.tree import page_digests, root_digest
from greenroom.messages.kv_events import KvEvents, Subscribed
from greenroom.messages.wire import encode
from tests.routers import Mirror
from tests.simulation import world
from tests.simulation.storm import Storm

SEEDS = 140


def mirrored(mirror, is_plain):
    class Mirrored(KvManager):
        def __init__(self, plan, board):
            super().__init__(plan, board, publishes=True)

        def handle(self, *messages):
            sends = super().handle(*messages, *[Subscribed()] * (mirror.heard["turns"] % 23 == 22))
            mirror.heard["turns"] += 1
            for _, message, _ in sends:
                if isinstance(message, KvEvents):
                    mirror.read(encode((0.0, message.events, 0)))
            check(self, mirror, is_plain)
            return sends

    return Mirrored


def check(manager, mirror, is_plain):
    told = set(mirror.blocks.values())
    for _, tokens in told - {(None, tokens[:-16]) for _, tokens in told}:
        digests = page_digests(root_digest("0::"), tokens)
        assert manager._cache.resumable_depth(digests) == len(digests), "a router was told of a prefix that would miss"
    if is_plain:
        assert mirror.blocks.keys() == {int.from_bytes(key[-9:-1]) for key in manager.state.stocks[0].tree.nodes}
    for holder in manager.state.holders.by_id.values() if not manager.plan.model.senses else ():
        assert {int.from_bytes(digest[-8:]) for digest in holder.digests} <= mirror.blocks.keys()


def test_a_router_knows_the_prefix_tree_through_any_faults(monkeypatch):
    heard = Counter()
    for seed in range(SEEDS):
        plan, mirror = Storm(seed).world.plan, Mirror()
        if plan.adapter_slots or plan.model.short_rope_tokens or plan.model.source_tokens:
            continue
        is_plain = not (plan.tiering or plan.model.senses) and plan.model.cache_groups[-1].kind in ("full", "latent")
        with monkeypatch.context() as patch:
            patch.setattr(world, "KvManager", mirrored(mirror, is_plain))
            Storm(seed).run()
        heard += mirror.heard + Counter({"plain storms" if is_plain else "other storms": 1})
    least = {"BlockStored": 300, "BlockRemoved": 30, "AllBlocksCleared": 100, "plain storms": 5, "other storms": 30}
    assert not {name: heard[name] for name, count in least.items() if heard[name] < count}
