"""Threads beside the supervisor's own."""

import signal
import threading
from collections.abc import Callable


def start_deaf_thread(work: Callable[[], object]) -> threading.Thread:
    """No signal goes to it, or to those that it starts. One that did would leave the main thread asleep."""
    thread = threading.Thread(target=work, daemon=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        thread.start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return thread
