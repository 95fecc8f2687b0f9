import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[3] / "scripts" / "compile-gpu-kernels"


def test_each_kernel_compiles_for_a_real_chip_and_fits_it():
    result = subprocess.run([sys.executable, SCRIPT, "--once"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert {line.split()[1] for line in result.stdout.splitlines()[:-1]} == {"sm_80", "sm_90", "gfx942"}
