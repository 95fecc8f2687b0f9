"""What an adapter is checked against."""

from greenroom.messages.base import Value

ANY_EXPERT = "*"


class LinearLayer(Value, frozen=True):
    """A matrix that an adapter may change, under one of the names that checkpoints have for it.

    With `experts`, it stands for a matrix of each: modules whose numbers take the place of ANY_EXPERT in the name, or
    else one fused tensor.
    """

    name: str
    outputs: int
    inputs: int
    experts: int = 0
    refusal: str = ""  # Why no adapter may change it in this layout, if none may.

    @property
    def is_fused(self) -> bool:
        return self.experts > 0 and ANY_EXPERT not in self.name
