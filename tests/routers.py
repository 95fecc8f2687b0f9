"""What a cache-aware router makes of KV events. It knows only their bytes."""

import socket
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress

import msgspec


class Mirror:
    def __init__(self):
        self.blocks = {}  # For each hash, the adapter and all the tokens up to the block's end.
        self.heard = Counter()

    def read(self, payload):
        _, events, _ = msgspec.msgpack.decode(payload)
        for event in events:
            self.heard[event["type"]] += 1
            match event["type"]:
                case "AllBlocksCleared":
                    self.blocks.clear()
                case "BlockRemoved" if self.heard["AllBlocksCleared"]:
                    for block in event["block_hashes"]:
                        del self.blocks[block]
                case "BlockStored" if self.heard["AllBlocksCleared"]:
                    self._store(event)

    def cached_tokens(self, prompt, adapter=None):
        known, tokens = set(self.blocks.values()), 0
        while tokens + 16 <= len(prompt) and (adapter, tuple(prompt[: tokens + 16])) in known:
            tokens += 16
        return tokens

    def _store(self, event):
        parent, size = event["parent_block_hash"], event["block_size"]
        before = () if parent is None else self.blocks[parent][1]
        assert len(event["token_ids"]) == size * len(event["block_hashes"])
        for count, block in enumerate(event["block_hashes"], 1):
            assert block not in self.blocks, "a block was stored twice"
            self.blocks[block] = event["lora_name"], (*before, *event["token_ids"][: size * count])


@contextmanager
def reserved_port():
    """The system gives it to nobody else meanwhile, and a server can listen on it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextmanager
def reserved_pair():
    """The same, for a port and the one after it."""
    with ExitStack() as stack:
        while True:
            port, holder = stack.enter_context(reserved_port()), stack.enter_context(socket.socket())
            with suppress(OSError):
                holder.bind(("127.0.0.1", port + 1))
                break
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Only now, or it could be another's too.
        yield port
