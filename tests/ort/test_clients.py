"""Clients give on us what they give on ONNX Runtime. `-s` shows the times. docs/onnxruntime.md says what to install."""

import json
import os
import subprocess
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = {
    "piper": "piper",
    "rapidocr": "rapidocr",
    "silero": "silero_vad",
    "magika": "magika",
    "kokoro": "kokoro_onnx",
    "fastembed": "fastembed",
    "fastembed_parallel": "fastembed",
    "onnx_asr": "onnx_asr",
    "optimum": "optimum",
    "optimum_bound": "optimum",
}


@cache
def outcome(client, *launcher):
    command = [sys.executable, *launcher, Path(__file__).with_name("clients.py"), client]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]) | {"log": done.stderr}


def assert_alike(ours, theirs):
    if isinstance(theirs, float) or (isinstance(theirs, list) and isinstance(theirs[0], float)):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max(), strict=True)
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    else:
        assert ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize("client", PACKAGES)
def test_a_client_runs_unchanged(client, device):
    if not find_spec(PACKAGES[client]):
        pytest.skip(f"{PACKAGES[client]} is not installed")
    theirs, ours = outcome(client), outcome(client, "-m", "ggml_py.ort", "--device", device)
    print(f"\n{client}:", *(f"{key} {ours[key]:.3f} s against {theirs[key]:.3f} s;" for key in ("first", "best")))
    assert_alike(ours["result"], theirs["result"])
    assert "ggml_py: running" not in theirs["log"]
    assert ours["log"].count(f"on {device}") >= (3 if client.endswith("parallel") else 1), "each worker says so too"
