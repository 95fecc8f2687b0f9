"""Commands run in the test's own process, which spares each of them an interpreter's start."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from greenroom.gateway.cli.app import main


class Ended(NamedTuple):
    code: int
    stdout: str
    stderr: str


def command(*arguments, stdin=""):
    stdout, stderr = io.StringIO(), io.StringIO()
    process = patch.multiple(sys, argv=["greenroom", *map(str, arguments)], stdin=io.StringIO(stdin))
    with process, redirect_stdout(stdout), redirect_stderr(stderr):
        try:
            main()
        except SystemExit as ending:
            code = ending.code
    failed = isinstance(code, str)
    return Ended(1 if failed else code, stdout.getvalue(), stderr.getvalue() + (code if failed else ""))
