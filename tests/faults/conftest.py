import os
import subprocess
from pathlib import Path

import pytest
from platforms import WINDOWS


@pytest.fixture(scope="session")
def driver(gpu, tmp_path_factory):
    """The path of the built faulty_driver.c."""
    if WINDOWS:
        pytest.skip("Windows has no symbols that one library can take over from another")
    source, library = Path(__file__).with_name("faulty_driver.c"), tmp_path_factory.mktemp("driver") / "faulty.so"
    subprocess.run([os.environ.get("CC", "cc"), "-shared", "-fPIC", "-O1", "-o", library, source], check=True)
    return str(library)
