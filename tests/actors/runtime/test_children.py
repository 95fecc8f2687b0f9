import signal
import subprocess
from unittest.mock import Mock

from greenroom.actors.runtime.board import Board
from greenroom.actors.runtime.supervisor.child import LOOK_INTERVAL_S, Child


def test_a_gateway_that_is_too_busy_for_a_ping_has_not_hung_while_a_ledger_moves():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        gateway = Child("gateway", process.pid, Mock(), Board(), None)
        gateway.started, gateway.ledger_boards = True, [Board(), Board()]
        for _ in range(20):
            gateway.ledger_boards[1].advance()
            gateway.look(4 * LOOK_INTERVAL_S)
        assert gateway.fate != "a hang"
        for _ in range(4):
            gateway.look(4 * LOOK_INTERVAL_S)
        assert (gateway.fate, process.wait()) == ("a hang", -signal.SIGKILL)
