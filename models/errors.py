"""The one error that loading a model raises."""


class ModelError(Exception):
    """The model can't be served. The message is one line that names the cause."""
