"""A later session, or process, finds the plans of an earlier one on disk. None that is stale may run."""

import os
import subprocess
import sys
from contextlib import closing
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
from platforms import needs_links
from small_models import assert_same, model, normal

import ggml_py as gg
from ggml_py import ort, system
from ggml_py.busy import Helpers
from ggml_py.ir import ops
from ggml_py.ir.node import constant
from ggml_py.onnx.loading import model as loading
from ggml_py.onnx.loading.digests import file_digest
from ggml_py.onnx.loading.wire import Span
from ggml_py.runtime import saved_plans
from ggml_py.runtime.runtime import Runtime
from ggml_py.runtime.serialization import NotData, dumps, loads

TEXT = """g (int64[n] ids) => (float[n, 96] y) {
    rows = Gather(table, ids)
    hidden = MatMul(rows, up)
    scaled = Mul(hidden, gain)
    bent = Relu(scaled)
    y = MatMul(bent, head)
}"""


def network(seed=0, gain=1, tied=True):
    table = normal(96, 64, seed=seed)
    head = np.ascontiguousarray(table.T) if tied else normal(64, 96, seed=seed + 7)
    return model(TEXT, table=table, up=normal(64, 64, seed=seed + 1) / 8, gain=np.float32(gain), head=head)


def ids(count):
    return {"ids": np.arange(count) % 96}


@pytest.fixture(autouse=True)
def no_plans_from_disk(tmp_path, monkeypatch):
    """Here they do come from disk, and from a folder of the test's own."""
    gg.devices()  # a driver keeps its own cache where it was
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(saved_plans, "FEWEST_STEPS", 0)


@pytest.fixture
def compiled():
    with mock.patch.object(Runtime, "compile", autospec=True, side_effect=Runtime.compile) as compile_:
        yield compile_


def save(proto, path, form="inline"):
    """Over whatever is there, keeping its times."""
    before = {each: each.stat() for each in path.parent.iterdir() if each.is_file()}
    path.with_name("weights").unlink(missing_ok=True)
    if form == "converted":
        gg.convert(proto, path)
    else:
        copy = onnx.ModelProto.FromString(proto.SerializeToString())
        onnx.save(copy, path, save_as_external_data=form == "external", location="weights", size_threshold=0)
    for each, status in before.items():
        assert each.stat().st_size == status.st_size
        os.utime(each, ns=(status.st_atime_ns, status.st_mtime_ns))
    return path


def assert_right(session, proto, feeds):
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feeds)
    for actual, wanted in zip(session.run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-4 * abs(wanted).max(initial=0), rtol=0, strict=True)


@pytest.mark.parametrize("form", ["inline", "external", "converted"])
def test_a_second_session_compiles_nothing(device, tmp_path, compiled, form):
    path = save(proto := network(), tmp_path / "model.onnx", form)
    first = gg.InferenceSession(path, device=device).run(None, ids(20))
    compiled.reset_mock()
    with mock.patch.object(loading, "_build", side_effect=loading._build) as build:
        second = gg.InferenceSession(path, device=device)
        np.testing.assert_equal(second.run(None, ids(20)), first)
        assert_right(second, proto, ids(25))
    assert not compiled.called and build.called == (form == "external")


@pytest.mark.parametrize("form", ["inline", "external", "converted"])
@pytest.mark.parametrize("change", [{"seed": 3}, {"gain": 2}, {"gain": -1}, {"tied": False}], ids=str)
def test_weights_change_while_the_name_size_time_and_graph_do_not(device, tmp_path, compiled, form, change):
    if form == "converted" and "tied" in change:
        change = {"seed": 4}  # conversion stores tied weights once, so the size would differ
    for count, proto in ((1, network()), (1, network(**change)), (0, network())):
        path = save(proto, tmp_path / "model.onnx", form)
        with gg.InferenceSession(path, device=device) as session:
            assert_right(session, proto, ids(20))
        assert compiled.call_count == count
        compiled.reset_mock()  # its record of the calls keeps the weights mapped


def joined_weights(lengths, seed=0):
    weights = {f"w{at}": normal(length, seed=seed + at) for at, length in enumerate(lengths)}
    text = f"g (float[1] x) => (float[n] y) {{ all = Concat<axis = 0>({', '.join(weights)}) y = Add(x, all) }}"
    return model(text, **weights)


LENGTHS = (300_001, 5000, 1_400_003, 5002, 131_072)  # within one of the blocks that are hashed, and across several


def test_a_second_session_reads_its_weights_while_it_hashes_them(tmp_path):
    path, feeds = save(proto := joined_weights(LENGTHS), tmp_path / "model.onnx"), {"x": normal(1)}
    gg.InferenceSession(path, device="cpu").run(None, feeds)
    with mock.patch.object(system, "read_at", side_effect=system.read_at) as read:
        session = gg.InferenceSession(path, device="cpu")
    assert sum(len(buffer) for call in read.call_args_list for buffer in call.args[1]) == path.stat().st_size
    assert_right(session, proto, feeds)


def test_a_file_of_the_same_size_has_its_weights_elsewhere(tmp_path):
    for lengths, seed in (LENGTHS, 0), (LENGTHS[::-1], 0), (LENGTHS, 0), (LENGTHS[::-1], 9):
        path = save(proto := joined_weights(lengths, seed), tmp_path / "model.onnx")
        assert_right(gg.InferenceSession(path, device="cpu"), proto, {"x": normal(1)})


@pytest.mark.parametrize("position", [0, (1 << 19) - 1, 1 << 19, 3 << 20, (5 << 20) + 6])
def test_the_digest_covers_every_byte_whichever_are_kept(tmp_path, position):
    content, path = np.random.default_rng(0).integers(0, 256, (5 << 20) + 7, np.uint8), tmp_path / "file"

    def digest(*spans, size=content.size):
        content.tofile(path)
        kept = {span: np.zeros(span.length, np.uint8) for span in spans}
        with path.open("rb") as file, closing(Helpers(2, "reader")) as helpers:
            found = file_digest(file, size, helpers, kept)
        assert all(np.array_equal(data, content[span.offset : sum(span)]) for span, data in kept.items())
        return found

    spans = Span(5, 4096), Span(4101, (1 << 19) - 4101), Span(1 << 20, 3_000_000), Span(5 << 20, 7)
    assert (before := digest()) == digest(*spans)
    content[position] ^= 1
    assert before != digest() == digest(*spans)
    assert digest(size=content.size + 1) is None


def test_weights_that_change_between_loading_and_compiling_are_not_saved(tmp_path):
    proto = model("g (float[4] x) => (float[4] y) { s = ReduceMax(w) y = Add(x, s) }", w=np.ones(4096, np.float32))
    path, weights = save(proto, tmp_path / "model.onnx", "external"), tmp_path / "weights"
    status, feeds = weights.stat(), {"x": normal(4)}

    def fill(value):
        np.memmap(weights, np.float32, "r+")[:] = value
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))

    with gg.InferenceSession(path, device="cpu") as session:
        fill(7)
        session.run(None, feeds)
    fill(1)
    assert_right(gg.InferenceSession(path, device="cpu"), proto, feeds)


@needs_links
def test_links_to_external_data_are_led_elsewhere(tmp_path):
    proto = model(
        "g (float[4] x) => (float[4] y) { s = Add(x, a) t = Mul(s, b) y = Add(t, c) }",
        **dict.fromkeys("abc", np.ones(4, np.float32)),
    )
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    for value in (1, 5):
        np.full(4, value, np.float32).tofile(tmp_path / str(value))
    for a, b, c in (1, 1, 5), (1, 5, 5):
        for name, value in zip("abc", (a, b, c)):
            (tmp_path / name).unlink()
            (tmp_path / name).symlink_to(str(value))
        (y,) = gg.InferenceSession(tmp_path / "m.onnx", device="cpu").run(None, {"x": np.ones(4, np.float32)})
        np.testing.assert_array_equal(y, (1 + a) * b + c)


def test_constants_that_were_folded_without_denormals_serve_no_other_session(tmp_path):
    text = "g (float[4] x) => (float[4] y) { c = Mul(tiny, huge) y = Mul(x, c) }"
    proto = model(text, tiny=np.full(4, 1e-40, np.float32), huge=np.full(4, 1e38, np.float32))
    path, feeds, options = save(proto, tmp_path / "model.onnx"), {"x": np.ones(4, np.float32)}, ort.SessionOptions()
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    assert not ort.InferenceSession(path, options, device="cpu").run(None, feeds)[0].any()
    np.testing.assert_allclose(gg.InferenceSession(path, device="cpu").run(None, feeds)[0], 0.01, rtol=1e-4)


def test_an_operator_between_two_plans_needs_no_graph(tmp_path):
    proto = model("g (float[n] x) => (int64[1, m] y) { r = Relu(x) at = NonZero(r) y = Add(at, at) }")
    path, feeds = save(proto, tmp_path / "model.onnx"), {"x": normal(50)}
    gg.InferenceSession(path, device="cpu").run(None, feeds)
    with mock.patch.object(loading, "_build", side_effect=AssertionError):
        assert_right(gg.InferenceSession(path, device="cpu"), proto, feeds)


def test_the_graph_is_built_later_though_the_file_is_gone(device, tmp_path, compiled):
    path = save(proto := network(), tmp_path / "model.onnx")
    gg.InferenceSession(path, device=device).run(None, ids(20))
    session = gg.InferenceSession(path, device=device)
    path.write_bytes(b"")
    for count in (20, 1, 0, 300, 20):
        assert_right(session, proto, ids(count))
    assert compiled.call_count > 1


@pytest.mark.parametrize(
    "settings",
    [{"precision": "fast"}, {"threads": 3}, {"rewrites": False}, {"skip_passes": ["fusion"]}, {"weights": "f16"}],
    ids=str,
)
def test_other_settings_get_plans_of_their_own(device, tmp_path, compiled, settings):
    path = save(network(), tmp_path / "model.onnx")
    for count, each in ((1, {}), (2, settings), (2, {}), (2, settings)):
        gg.InferenceSession(path, device=device, **{"threads": 2, **each}).run(None, ids(20))
        assert compiled.call_count == count


def test_a_plan_that_was_traced_at_a_far_smaller_size_is_not_taken(tmp_path, compiled):
    path = save(network(), tmp_path / "model.onnx")
    for count, size in ((1, 4), (1, 10), (2, 400), (2, 300), (2, 5)):
        gg.InferenceSession(path, device="cpu").run(None, ids(size))
        assert compiled.call_count == count


def test_nothing_of_a_model_given_as_bytes_is_saved(tmp_path):
    gg.InferenceSession(network().SerializeToString(), device="cpu").run(None, ids(20))
    assert not (tmp_path / "cache").exists()


def test_any_missing_or_damaged_file_costs_only_time(device, tmp_path):
    path = save(proto := network(), tmp_path / "model.onnx")
    gg.InferenceSession(path, device=device).run(None, ids(20))
    files = list((tmp_path / "cache/ggml_py/compiled").glob("*/*"))
    assert len(files) >= 3
    for file in files:
        file.write_bytes(file.read_bytes()[:-1])
        assert_right(gg.InferenceSession(path, device=device), proto, ids(20))
        file.unlink()
        assert_right(gg.InferenceSession(path, device=device), proto, ids(20))


SEGMENTS = """g (float[n] x, int64 count) => (float[m] y, float[n] noise, float[n] looped) {
    doubled = Add(x, x)
    unique = Unique(doubled)
    first = RandomUniformLike(unique)
    second = RandomNormalLike(x)
    noise = Mul(second, x)
    y = Add(unique, first)
    looped = Loop(count, "", x) <body = b (int64 i, bool go, float[n] a) => (bool go, float[n] next) {
        t = Tanh(a)
        next = Add(t, doubled)
    }>
}"""


def test_segments_loops_and_seeded_draws_repeat(device, tmp_path, compiled):
    path = save(model(SEGMENTS), tmp_path / "model.onnx")
    runs = [{"x": normal(size, seed=size), "count": np.array(3)} for size in (9, 9, 12, 11)]

    def results(seed):
        session = gg.InferenceSession(path, device=device, seed=seed)
        return [session.run(None, feeds) for feeds in runs]

    first = results(1)
    compiled.reset_mock()
    assert_same(results(1), first)
    assert not compiled.called
    assert not np.array_equal(results(2)[0][1], first[0][1])
    assert not np.array_equal(first[0][1], first[1][1])


def test_a_plan_that_was_steered_by_a_value_serves_only_that_value(device, tmp_path):
    proto = model("""g (float[n] x, bool c) => (float[n] y) {
        y = If(c) <then_branch = t () => (float[n] a) { a = Exp(x) }, else_branch = e () => (float[n] b) { b = Neg(x) }>
    }""")
    path = save(proto, tmp_path / "model.onnx")
    for condition in (True, False, True, False):
        assert_right(gg.InferenceSession(path, device=device), proto, {"x": normal(5), "c": np.array(condition)})


def test_another_process_compiles_nothing(device, tmp_path):
    path = save(model(SEGMENTS), tmp_path / "model.onnx")
    program = f"""
import sys, numpy as np, ggml_py as gg
from ggml_py.runtime import runtime, saved_plans
saved_plans.FEWEST_STEPS = 0
if sys.argv[1] == "second":
    runtime.compile_plan = None
    gg.jit(lambda: 0)  # so that the two differ in more than that
session = gg.InferenceSession({str(path)!r}, device={device!r}, seed=1)
print(session.run(None, {{"x": np.arange(9, dtype=np.float32), "count": np.array(2)}}))
"""
    first, second = (
        subprocess.run([sys.executable, "-c", program, turn], capture_output=True, text=True, check=True).stdout
        for turn in ("first", "second")
    )
    assert first == second and "array" in first


def test_sums_over_weights_are_saved_as_numbers():
    weights = normal(300, 200)
    content = dumps(ops.reduce(constant(weights), "sum", (0,)))
    assert len(content) < weights.nbytes / 100
    np.testing.assert_allclose(loads(content).value[0], weights.sum(0, float), rtol=1e-6)


def test_equal_plans_have_equal_bytes(device, compiled, monkeypatch):
    plans = []
    compile_ = compiled.side_effect
    compiled.side_effect = lambda *arguments: plans.append(compile_(*arguments)) or plans[-1]
    for seed in (0, 0, 1):
        gg.InferenceSession(network(seed), device=device).run(None, ids(20))
    first, same, other = map(dumps, plans)
    assert first == same != other
    assert dumps(loads(first)) == first


@pytest.mark.parametrize("name", ["os:system", "ggml_py.disk_cache:write", "ggml_py.disk_cache:Path"])
def test_reading_makes_only_records(name):
    content = dumps(Span(1, 2))
    assert loads(content) == Span(1, 2)
    with pytest.raises(NotData):
        loads(content.replace(b"ggml_py.onnx.loading.wire:Span", name.encode()))
