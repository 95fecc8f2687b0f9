"""`greenroom` and `python -m greenroom`."""

from greenroom.gateway.cli.app import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
