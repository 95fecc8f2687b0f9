"""The errors that loading a model or an adapter raises."""


class ModelError(Exception):
    """The model can't be served. The message is one line that names the cause."""


class AdapterError(ModelError):
    """An adapter can't be served on this model."""
