import subprocess
import sys

from tests.commands import command
from tests.servers import PATIENCE_S


def test_help_lists_every_command_and_a_slip_is_pointed_out():
    listed = [line.split()[0] for line in command("--help").stdout.partition("Commands:\n")[2].splitlines()]
    assert " ".join(listed) == "serve doctor chat batch bench ps swap scale roll tap inspect replay trace chaos"
    assert "No such command 'sevre'" in command("sevre").stderr


def test_serve_imports_nothing_slow_before_it_starts_the_actors():
    code = """if True:
        import atexit, sys
        from greenroom.gateway.cli.app import main
        atexit.register(lambda: print({"aiohttp", "numpy", "rich", "torch", "transformers"} & sys.modules.keys()))
        main()
    """
    arguments = [sys.executable, "-P", "-c", code, "serve", "./nothing", "--port", "0"]
    ended = subprocess.run(arguments, capture_output=True, text=True, timeout=PATIENCE_S)
    assert (ended.stdout.splitlines()[-1], ended.stderr) == ("set()", "error: there is no folder ./nothing\n")
