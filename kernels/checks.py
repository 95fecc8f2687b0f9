"""How every device's launchers refuse what their kernels can't take."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)
