"""An output on the device that appends to an input is written in place, and no value that was kept can tell."""

import itertools
import math
import re

import numpy as np
import pytest
from small_models import assert_same, model, normal

import ggml_py as gg
from ggml_py.backends.memory import DeviceArray
from ggml_py.compiler.modes import Mode, Retry
from ggml_py.runtime.program import Program

ATTEND = """g (T[b,2,t,4] new, T[b,2,n,4] past) => (T[b,2,t,?] scores, T[b,2,?,4] present) {
    key = Neg(new)
    present = Concat<axis = 2>(past, key)
    keys = Transpose<perm = [0, 1, 3, 2]>(present)
    scores = MatMul(new, keys)
}"""


def on_device(array):
    return gg.OrtValue.ortvalue_from_numpy(array, "gpu")


def binding_for(session, **feeds):
    binding = session.io_binding()
    for name, feed in feeds.items():
        (binding.bind_ortvalue_input if isinstance(feed, gg.OrtValue) else binding.bind_cpu_input)(name, feed)
    for output in session.get_outputs():
        binding.bind_output(output.name, "gpu")
    return binding


def run(session, **feeds):
    session.run_with_iobinding(binding := binding_for(session, **feeds))
    return binding.get_outputs()


def share_memory(a, b):
    if isinstance(a.content, DeviceArray):
        return a.content.allocation is b.content.allocation
    return np.shares_memory(a.content, b.content)


def appending(device, axis, kind="float"):
    source = f"g (T[a,b,c] past, T[d,e,f] new) => (T[?,?,?] y) {{ y = Concat<axis = {axis}>(past, new) }}"
    source = source.replace("T[", f"{kind}[")
    return gg.InferenceSession(model(source), device=device)


@pytest.mark.parametrize(("batch", "dtype"), [(1, np.float32), (2, np.float32), (2, np.float16)])
def test_a_cache_grows_in_place_and_earlier_values_keep(device, batch, dtype):
    source = ATTEND.replace("T[", "float16[" if dtype == np.float16 else "float[")
    session = gg.InferenceSession(model(source), device=device)
    whole = (normal(batch, 2, 260, 4) * 4).round().astype(dtype)  # so that float16 holds the scores

    def extended(cache, new):
        scores, present = run(session, new=-new, past=cache)
        assert_same(scores.numpy(), -new @ np.concatenate([cache.numpy(), new], 2).mT)
        return present

    caches = {0: on_device(whole[:, :, :0])}
    for start, stop in itertools.pairwise([0, *range(20, 30), 43, 60, *range(126, 131), 260]):
        caches[stop] = extended(caches[start], whole[:, :, start:stop])
    assert share_memory(caches[22], caches[128]) and not share_memory(caches[128], caches[129])
    for length in (25, 260, 260):  # as in a beam search
        branch = extended(caches[length], new := whole[:, :, :1] + 1)
        assert_same(branch.numpy(), np.concatenate([whole[:, :, :length], new], 2))
    for length, cache in caches.items():
        assert cache.numpy().flags.c_contiguous
        assert_same(cache.numpy(), whole[:, :, :length])
    (present,) = session.run(["present"], {"new": -new, "past": caches[43]})
    assert_same(present, np.concatenate([whole[:, :, :43], new], 2))
    assert present.flags.c_contiguous and not np.shares_memory(present, caches[43].content)


def test_a_step_writes_only_what_it_adds(device):
    source = """g (float[1,2,1,64] new, float[1,2,n,64] past) => (float[1,2,?,64] present) {
        key = Tanh(new) present = Concat<axis = 2>(past, key) }"""
    session = gg.InferenceSession(model(source), device=device)
    binding = binding_for(session, new=on_device(normal(1, 2, 1, 64)), past=on_device(normal(1, 2, 50, 64)))
    steps = session._runtime.explain(lambda: session.run_with_iobinding(binding))
    assert {math.prod(map(int, re.findall(r"\d+", step.what.rpartition("[")[2]))) for step in steps} == {128}
    assert device == "cpu" or len(steps) == 1


@pytest.mark.parametrize(("kind", "dtype"), [("uint8", np.uint8), ("float16", np.float16), ("int64", np.int64)])
def test_growing_along_one_axis_after_another(device, kind, dtype):
    sessions = [appending(device, axis, kind) for axis in range(3)]
    value = on_device(expected := np.arange(30, dtype=dtype).reshape(2, 5, 3))
    for turn, axis in enumerate([1, 1, 2, 0, 0, 2, 1]):
        new = expected.take([0], axis) + dtype(turn)
        (value,), expected = run(sessions[axis], past=value, new=new), np.concatenate([expected, new], axis)
        assert_same(value.numpy(), expected)


def test_a_grown_value_serves_other_models(device):
    (value,) = run(appending(device, 1), past=on_device(normal(2, 5, 4)), new=normal(2, 1, 4))
    expected = np.concatenate([normal(2, 5, 4), normal(2, 1, 4)], 1)
    for other in device, "cpu":
        session = gg.InferenceSession(model("g (float[2,6,4] x) => (float[2,6,4] y) { y = Neg(x) }"), device=other)
        assert_same(run(session, x=value)[0].numpy(), -expected)


def test_a_grown_value_as_a_shared_buffer_leaves_the_shorter_ones_alone(device):
    values = [on_device(normal(1, 4, 4))]
    for _ in range(2):
        values += run(appending(device, 1), past=values[-1], new=normal(1, 1, 4))
    before = values[1].numpy()
    source = "g (float[1,6,4] past, float[1,1,4] new) => (float[1,6,4] y) { y = TensorScatter(past, new) }"
    session = gg.InferenceSession(model(source, opset=24), device=device)
    binding = binding_for(session, past=values[2], new=np.ones((1, 1, 4), np.float32))
    binding.bind_ortvalue_output("y", values[2])
    session.run_with_iobinding(binding)
    assert_same([values[1].numpy(), values[2].numpy()[0, 0]], [before, np.ones(4, np.float32)])


@pytest.mark.parametrize(
    "other",
    [
        "y = Concat<axis = 1>(past, past)",
        "y = Concat<axis = 1>(present, new)",
        "y = Identity(past)",
        "y = Identity(present)",
        "squares = Slice(past, zeros, twos) each = Det(squares) factor = ReduceSum(each) y = Mul(present, factor)",
    ],
)
def test_other_readers(device, other):
    source = f"""g (float[2,n,4] past, float[2,1,4] new) => (float[2,?,4] present, float[2,?,4] y) {{
        key = Tanh(new) present = Concat<axis = 1>(past, key) {other} }}"""
    proto = model(source, zeros=np.zeros(3, np.int64), twos=np.full(3, 2))
    session, reference = gg.InferenceSession(proto, device=device), gg.InferenceSession(proto, device="cpu")
    cache, kept, expected = on_device(past := normal(2, 3, 4)), [], []
    for step in range(3):
        kept += run(session, past=cache, new=(new := normal(2, 1, 4, seed=step)))
        expected += reference.run(None, {"past": past, "new": new})
        cache, past = kept[-2], expected[-2]
    assert_same([value.numpy() for value in kept], expected)


@pytest.mark.parametrize("fault", [Retry(Mode.SAFE), MemoryError()], ids=["retry", "memory"])
def test_a_step_is_repeated_after_it_has_written(device, fault, monkeypatch):
    session, whole = appending(device, 1), normal(2, 7, 4)
    (cache,) = run(session, past=on_device(whole[:, :5]), new=whole[:, 5:6])
    faults, succeed = [fault], Program.run

    def failing_once(*arguments):
        results = succeed(*arguments)
        if faults:
            raise faults.pop()
        return results

    monkeypatch.setattr(Program, "run", failing_once)
    (longer,) = run(session, past=cache, new=whole[:, 6:])
    assert not faults
    assert_same([cache.numpy(), longer.numpy()], [whole[:, :6], whole])
