"""Clients give on us what they give on ONNX Runtime. docs/onnxruntime.md says what to install."""

from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest

from benchmarks.clients import CLIENTS, outcome

reference = cache(outcome)


def assert_alike(ours, theirs):
    if isinstance(theirs, float) or (isinstance(theirs, list) and isinstance(theirs[0], float)):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(theirs).max(), strict=True)
    elif isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    else:
        assert ours == theirs


@pytest.mark.slow
@pytest.mark.parametrize("client", CLIENTS)
def test_a_client_runs_unchanged(client, device):
    if not find_spec(package := CLIENTS[client].module.partition(".")[0]):
        pytest.skip(f"{package} is not installed")
    theirs, ours = reference(client, 1), outcome(client, 1, device)
    assert_alike(ours["result"], theirs["result"])
    assert "ggml_py: running" not in theirs["log"]
    assert ours["log"].count(f"on {device}") >= (3 if client.endswith("parallel") else 1), "each worker says so too"
