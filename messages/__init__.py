"""Every type that crosses a process boundary. This package imports nothing else of ours."""
