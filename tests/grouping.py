"""Which tests go to one worker together, and which go first, when pytest-xdist runs the suite."""

from pathlib import Path

import pytest

_CHAOS = Path(__file__).parent / "chaos"
_COSTLY_FIXTURES = {"_real_server", "_scripted_server"}
_LONGEST = ("chaos", "protocols")  # These start first, so that the short groups even out the end.


def group_for_workers(items):
    """Tests that share a costly fixture stay together, so that it is made once. A file is never split."""
    costly = {item.path for item in items if _COSTLY_FIXTURES.intersection(item.fixturenames)}

    def group(item):
        if item.path.is_relative_to(_CHAOS):
            return "chaos"
        return "protocols" if item.path in costly else item.nodeid.partition("::")[0]

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
    items.sort(key=lambda item: _LONGEST.index(group(item)) if group(item) in _LONGEST else len(_LONGEST))
