"""Memory that really runs out. test_faulty_driver.py has the failures that a driver must be made to have."""

from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
from fault_trials import alone, assert_right, assert_works, unsanitized
from platforms import WINDOWS, needs_limits

import ggml_py as gg
from benchmarks.load import NETWORK, feeds_for, model
from benchmarks.memory import bytes_of
from ggml_py.core import quotas
from ggml_py.core.weight_memory import Slabs

SQUARES = 64
# All the squares exist at once, so a side of 2¹⁵ asks for 256 GiB.
GREEDY = model(
    "g (float[n, 1] x) => (float y) { row = Transpose(x) square0 = Mul(x, row) "
    + " ".join(f"square{at + 1} = Softmax(square{at})" for at in range(SQUARES))
    + f" sum{SQUARES} = Identity(square{SQUARES}) "
    + " ".join(f"sum{at} = MatMul(sum{at + 1}, square{at})" for at in reversed(range(SQUARES)))
    + " y = ReduceMax<keepdims = 0>(sum0) }"
)


def run_greedy(session, side):
    return session.run(None, {"x": np.ones((side, 1), np.float32)})[0]


def beyond_the_device(device):
    side = 1 << 15
    assert device == "cpu" or gg.find_device(device).memory.total < SQUARES * 4 * side**2
    session = gg.InferenceSession(GREEDY, device=device)
    for _ in range(2):
        limit = room_for(64 << 30) if device == "cpu" else nullcontext()  # a host may promise more than it has
        with limit, pytest.raises(gg.OutOfMemory, match="no room for"):
            run_greedy(session, side)
        assert run_greedy(session, 8) == pytest.approx(1, rel=1e-4)


@unsanitized
def test_a_run_beyond_the_devices_memory(device):
    if WINDOWS and device == "cpu":
        pytest.skip("Windows has no setrlimit")
    alone(beyond_the_device, device)


@contextmanager
def room_for(nbytes):
    """An address space that is full but for this much."""
    import resource

    used = bytes_of("VmSize")
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def running_in_little_room(device):
    session, small, large = gg.InferenceSession(NETWORK, device=device), feeds_for(4, 40), feeds_for(64, 512)
    if device == "gpu":  # lavapipe compiles in mid-run, and does not survive that without memory
        gg.InferenceSession(NETWORK, device=device).run(None, large)
    assert_works(session, small)
    for megabytes in range(16, 500, 1 if device == "cpu" else 16):
        with room_for(megabytes << 20):
            try:
                outputs = session.run(None, large)
                break
            except gg.OutOfMemory:
                assert_works(session, small)
    assert 16 < megabytes < 400
    assert_right(outputs, large)


@unsanitized
@needs_limits
def test_the_hosts_memory_runs_out_during_a_run(device):
    alone(running_in_little_room, device)


def taking_weights_in_little_room():
    slabs = Slabs()
    slabs.take(64 << 20)  # so that it expects many more
    with room_for(8 << 20):
        assert slabs.take(1 << 20).nbytes == 1 << 20


@unsanitized
@needs_limits
def test_a_weight_needs_no_room_for_those_that_may_follow():
    alone(taking_weights_in_little_room)


def loading_in_little_room(device, path):
    assert_works(gg.InferenceSession(NETWORK, device=device), feeds_for(2, 5))
    for source in (path, Path(path).read_bytes()):
        with room_for(16 << 20), pytest.raises(gg.OutOfMemory):
            gg.InferenceSession(source, device=device).run(None, {"x": np.float32(1)})
    assert gg.InferenceSession(path, device=device).run(None, {"x": np.float32(1)})[0] == 3


@unsanitized
@needs_limits
def test_the_hosts_memory_runs_out_during_a_load(device, tmp_path):
    graph = "g (float x) => (float y) { sums = Add(x, w) y = ReduceMax<keepdims = 0>(sums) }"
    (tmp_path / "model.onnx").write_bytes(model(graph, w=np.full(12 << 20, 2, np.float32)))
    alone(loading_in_little_room, device, str(tmp_path / "model.onnx"))


def test_a_run_beyond_the_containers_limit(device, monkeypatch):
    session = gg.InferenceSession(NETWORK, device=device)
    monkeypatch.setattr(quotas, "memory", lambda: 1 << 20)
    with pytest.raises(gg.OutOfMemory, match="control group allows 1,048,576"):
        session.run(None, feeds_for(64, 128))
    assert_works(session, feeds_for(2, 5))
