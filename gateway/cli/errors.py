"""How a command fails."""


class CommandError(Exception):
    """Printed as one line, with no traceback. The exit code is 1."""
