"""`gg.convert`, and opening what it writes."""

import base64
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import gguf
import numpy as np
import onnx
import pytest
from platforms import WINDOWS, needs_links
from small_models import assert_same, model, normal

import ggml_py as gg

BRANCHING = """g (float[n, 64] x, bool flag) => (float[n, 80] y, uint8[5000] bytes) {
    h = MatMul(x, w)
    y = If(flag) <
        then_branch = yes () => (float[n, 80] a) { a = MatMul(h, inner) },
        else_branch = no () => (float[n, 80] b) { b = Neg(h) }>
    bytes = Identity(table)
}"""
W, INNER, TABLE = normal(64, 80), normal(80, 80, seed=1), np.arange(5000).astype(np.uint8)
FEEDS = {"x": normal(3, 64, seed=2), "flag": True}


@pytest.fixture
def proto():
    proto = model(BRANCHING, w=W, table=TABLE)
    proto.graph.node[1].attribute[0].g.initializer.append(onnx.numpy_helper.from_array(INNER, "inner"))
    onnx.helper.set_model_props(proto, {"labels": "cat, dog"})
    return proto


@pytest.mark.parametrize("external", [False, True])
def test_one_standard_file_holds_the_model(device, proto, tmp_path, external):
    (tmp_path / "source").mkdir()
    onnx.save(proto, tmp_path / "source/m.onnx", save_as_external_data=external)
    gg.convert(tmp_path / "source/m.onnx", tmp_path / "m.gguf")
    session = gg.InferenceSession(tmp_path / "m.gguf", device=device)
    assert_same(session.run(None, FEEDS), [FEEDS["x"] @ W @ INNER, TABLE])
    assert session.get_modelmeta().custom_metadata_map == {"labels": "cat, dog"}
    tensors = {each.name.partition(".")[2]: each.data for each in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    np.testing.assert_array_equal(tensors["inner"], INNER)
    assert tensors["model"].size < 1000


@pytest.mark.parametrize("weights", ["f16", "q4_0"])
def test_narrow_weights_give_the_same_results_from_either_file(proto, tmp_path, weights):
    gg.convert(proto, tmp_path / "plain.gguf")
    gg.convert(tmp_path / "plain.gguf", tmp_path / "narrow.gguf", weights)
    with pytest.raises(gg.WriteError, match="a program has it open") if WINDOWS else nullcontext():
        gg.convert(tmp_path / "narrow.gguf", tmp_path / "narrow.gguf")
    expected = gg.InferenceSession(proto, device="cpu", weights=weights).run(None, FEEDS)[0]
    for name, asked in ("plain.gguf", weights), ("narrow.gguf", None), ("narrow.gguf", "q8_0"):
        actual = gg.InferenceSession(tmp_path / name, device="cpu", weights=asked).run(None, FEEDS)[0]
        np.testing.assert_array_equal(actual, expected)
    assert (tmp_path / "plain.gguf").stat().st_size - (tmp_path / "narrow.gguf").stat().st_size > W.nbytes * 0.49


def test_tied_narrow_weights_are_stored_once(tmp_path):
    text = "g (int64[n] ids) => (float[n, 80] y) { rows = Gather(table, ids) y = MatMul(rows, w) }"
    gg.convert(model(text, table=W.T.copy(), w=W), tmp_path / "m.gguf", "q8_0")
    assert len(gg.GGUF(tmp_path / "m.gguf").tensors) == 2


@pytest.mark.parametrize("difference", [0, 1])
def test_tied_weights_are_stored_once_if_they_are_equal(tmp_path, difference):
    table = normal(300, 32)
    head = table.T.copy()
    head[17, 123] += difference
    text = "g (int64[n] ids) => (float[n, 300] y) { rows = Gather(table, ids) y = MatMul(rows, head) }"
    gg.convert(model(text, table=table, head=head), tmp_path / "m.gguf")
    assert (tmp_path / "m.gguf").stat().st_size // table.nbytes == 1 + difference
    assert_same(gg.InferenceSession(tmp_path / "m.gguf").run(None, {"ids": [3, 299]}), [table[[3, 299]] @ head])


def test_opening_maps_the_file_and_does_not_import_onnx(proto, tmp_path):
    gg.convert(proto, tmp_path / "m.gguf", "q8_0")
    script = """import psutil, sys, ggml_py as gg
session = gg.InferenceSession(sys.argv[1], device="cpu")
session.run(None, {"x": [[0] * 64], "flag": True})
print("onnx" in sys.modules, any(each.path.endswith("m.gguf") for each in psutil.Process().memory_maps()))"""
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "m.gguf"]).split() == [b"False", b"True"]


def test_format_version_1_still_opens(tmp_path):
    """The file holds x @ w + b, where w[i, j] is (i + j) % 16 - 8 in Q4_0, and b is 0, 1, 2... in float32."""
    (tmp_path / "m.gguf").write_bytes(base64.b64decode(Path(__file__).with_name("format_1.gguf.base64").read_text()))
    (y,) = gg.InferenceSession(tmp_path / "m.gguf", device="cpu").run(None, {"x": np.eye(64) * 127})
    np.testing.assert_array_equal(y, (np.add.outer(range(64), range(64)) % 16 - 8) * 127 + np.arange(64))


def test_a_failed_conversion_leaves_the_target_alone(tmp_path):
    (tmp_path / "m.gguf").write_text("earlier")
    with pytest.raises(gg.Unsupported, match="Nonesuch"):
        gg.convert(model("g (float[1] x) => (float[1] y) { y = Nonesuch(x) }"), tmp_path / "m.gguf")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["earlier"]


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda tensors, keys: keys.update({"onnx.format_version": 2}), gg.Unsupported, "format version 2"),
        (lambda tensors, keys: keys.clear(), gg.InvalidModel, "no graph"),
        (lambda tensors, keys: tensors.update({"onnx.model": np.int8([-1] * 9)}), gg.InvalidModel, "damaged"),
        (lambda tensors, keys: tensors.pop("0.w"), gg.InvalidModel, "'0.w', which is not there"),
        (lambda tensors, keys: tensors.update({"0.w": np.float16(W)}), gg.InvalidModel, "not that of the narrow"),
        (lambda tensors, keys: tensors.update({"0.w": W.T}), gg.Unsupported, "type F32"),
    ],
)
def test_a_file_that_is_not_whole_is_refused(proto, tmp_path, damage, error, message):
    gg.convert(proto, tmp_path / "whole.gguf", "q8_0")
    file = gg.GGUF(tmp_path / "whole.gguf")
    damage(file.tensors, file.metadata)
    gg.write_gguf(tmp_path / "m.gguf", file.tensors, file.metadata)
    with pytest.raises(error, match=message):
        gg.InferenceSession(tmp_path / "m.gguf", device="cpu")


@pytest.mark.parametrize("name", ["m.onnx", "m.data", pytest.param("link", marks=needs_links)])
def test_the_target_cannot_be_a_file_of_the_source(proto, tmp_path, name):
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="m.data")
    if name == "link":
        (tmp_path / name).symlink_to("m.data")
    with pytest.raises(gg.InvalidArgument, match="is a file of the model"):
        gg.convert(tmp_path / "m.onnx", tmp_path / name)
    assert_same(gg.InferenceSession(tmp_path / "m.onnx").run(["y"], FEEDS), [FEEDS["x"] @ W @ INNER])
