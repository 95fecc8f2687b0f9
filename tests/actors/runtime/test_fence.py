import subprocess

import anyio
import pytest

from greenroom.actors.runtime import fence

NO_SUCH_CALL = 9999


@pytest.mark.parametrize("call", [fence._SYS_PIDFD_OPEN, NO_SUCH_CALL], ids=["pidfd", "a kernel with none"])
async def test_the_fence_holds_until_the_process_has_exited_and_not_when_its_files_close(call, monkeypatch):
    monkeypatch.setattr(fence, "_SYS_PIDFD_OPEN", call)
    command = ["sh", "-c", "exec >&-; read line; exit 3"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:  # noqa: ASYNC220
        assert child.stdout.read() == b""
        with anyio.move_on_after(0.05) as patience:
            await fence.wait_for_exit(child.pid)
        assert patience.cancelled_caught
        child.stdin.close()
        await fence.wait_for_exit(child.pid)
        assert child.poll() == 3
