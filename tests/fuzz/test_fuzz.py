"""A few of the fuzzer's mutations. `python tests/fuzz/fuzz.py` runs 100,000."""

import subprocess
import sys
from pathlib import Path

import pytest
from platforms import needs_limits

pytestmark = needs_limits  # damaged files may ask for any amount of memory


def test_damaged_files_give_a_result_or_our_error(device, tmp_path):
    first, count = (0, 600) if device == "cpu" else (600, 100)
    options = [f"--first={first}", f"--count={count}", f"--device={device}", f"--keep={tmp_path}"]
    fuzzer = subprocess.run(
        [sys.executable, Path(__file__).with_name("fuzz.py"), *options], capture_output=True, text=True
    )
    assert fuzzer.returncode == 0, fuzzer.stdout + fuzzer.stderr
    assert all(outcome in fuzzer.stdout for outcome in ("result", "refused at load", "refused at run"))


@pytest.mark.slow
def test_no_operator_lacks_a_check():
    sweep = subprocess.run([sys.executable, Path(__file__).with_name("sweep.py")], capture_output=True, text=True)
    assert sweep.returncode == 0, sweep.stdout + sweep.stderr
