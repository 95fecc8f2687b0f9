import pytest
import structlog


@pytest.fixture(autouse=True)
def _no_logs():
    """Thousands of simulated faults would each be logged."""
    with structlog.testing.capture_logs():
        yield
