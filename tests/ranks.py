"""The ranks of a layout as threads of this process, which talk through gloo as processes would."""

import tempfile
import threading
from pathlib import Path

from greenroom.kernels.peers import PeerLost, Peers

_PATIENCE_S = 300


def on_ranks(layout, work):
    """Each rank's `work(peers)`, by replica, stage and slice. It raises for the first that was at fault.

    The threads share torch's generator, so make anything random beforehand.
    """
    ranks = layout.all_ranks
    results, errors, finished = {}, [], threading.Barrier(len(ranks))

    def act(rank, meeting):
        peers = Peers(rank)
        try:
            peers.connect(meeting)
            results[rank] = work(peers)
            finished.wait()
        except BaseException as error:
            errors.append(error)
            finished.abort()
        finally:
            peers.close()

    with tempfile.TemporaryDirectory() as folder:
        threads = [threading.Thread(target=act, args=(rank, Path(folder) / "meeting"), daemon=True) for rank in ranks]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(_PATIENCE_S)
            if thread.is_alive():
                errors.append(TimeoutError("a rank is still waiting for the others"))
                break
    if errors:
        raise min(errors, key=lambda error: isinstance(error, PeerLost | threading.BrokenBarrierError))
    return [results[rank] for rank in ranks]
