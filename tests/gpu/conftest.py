import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    """A folder that holds libcuda.so, built against the cuda.h that comes with Triton."""
    folder, source = tmp_path_factory.mktemp("stand_in"), Path(__file__).with_name("stand_in") / "libcuda.c"
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", f"-I{headers}", "-o", folder / "libcuda.so", source]
    subprocess.run(command, check=True)
    return folder
