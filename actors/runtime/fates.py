"""How a process ended, in words. An exit code is negative for a signal."""

import signal


def fate_of(exit_code: int) -> str:
    return f"signal {-exit_code} ({signal.strsignal(-exit_code)})" if exit_code < 0 else f"exit code {exit_code}"


def ended_early(name: str, exit_code: int) -> str:
    hint = "; the machine may be out of memory" if exit_code == -signal.SIGKILL else ""
    return f"the {name} ended while starting, with {fate_of(exit_code)}{hint}"
