class GrammarError(Exception):
    """A constraint or a tool can't be enforced. The message tells the client why."""
