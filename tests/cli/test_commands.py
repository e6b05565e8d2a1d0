import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from ggml_py.cli.__main__ import main

X, B = np.arange(-3, 3, dtype=np.float32).reshape(2, 3), np.float32([1, 2, 3])
HEADER = '<ir_version: 10, opset_import: ["": 18]>'
AFFINE = """affine (float[n, 3] x, float[3] b) => (float[n, 3] file) <float[3] w = {2, 2, 2}> {
    scaled = Mul(x, w)  file = Add(scaled, b) }"""
NOISY = """noisy (float[n, 3] x) => (float[n, 3] y) {
    calm = Relu(x)  [dice] noise = RandomNormalLike(calm)  y = Add(calm, noise) }"""


def save(text, name="model.onnx"):
    onnx.save(onnx.parser.parse_model(HEADER + text), name)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(AFFINE)
    np.save("x.npy", X)
    np.save("b.npy", B.astype(np.float64))
    np.savez("both.npz", b=B, x=X)
    onnx.save_tensor(onnx.numpy_helper.from_array(B, "b"), "b.pb")
    for name in ("bad.npy", "bad.npz", "bad.pb", "bad.onnx"):
        (tmp_path / name).write_text("nonsense")


@pytest.fixture
def ask(capsys):
    """Runs a command for people and then for scripts, and gives the text and the facts."""

    def ask(line, status=0):
        assert main(line.split()) == status
        text = capsys.readouterr().out
        assert main([*line.split(), "--json"]) == status
        return text, json.loads(capsys.readouterr().out)

    return ask


def test_devices(ask, gpu):
    text, facts = ask("devices")
    assert [each["name"] for each in facts["devices"]][:2] == ["cpu", "gpu:0"] and "gpu:0" in text
    assert bool(facts["advice"]) == (facts["auto"] == "cpu")


def test_devices_says_what_to_install():
    hidden = {"VK_DRIVER_FILES": "absent.json", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "ggml_py.cli", "devices"]
    assert "mesa-vulkan-drivers" in subprocess.check_output(command, env=os.environ | hidden, text=True)


def test_inspect(ask, device):
    text, facts = ask(f"inspect model.onnx --device {device}")
    assert facts["inputs"] == {"x": "float32[n, 3]", "b": "float32[3]"} and "float32[n, 3]" in text
    assert (facts["operators"], facts["weights"]) == ({"Mul": 1, "Add": 1}, {"float32": 3})
    assert list(facts["steps"]) == [device]


def test_inspect_names_what_runs_on_the_host_and_what_cannot_run(ask):
    save(NOISY)
    assert "dice" in str(ask("inspect model.onnx")[1]["host"])
    save("odd (float[1] x) => (float[1] y) { y = Nonesuch(x) }")
    text, facts = ask("inspect model.onnx", status=1)
    assert "Nonesuch" in facts["unsupported"][0] and "Unsupported" in text


@pytest.mark.parametrize("inputs", ["x.npy b.npy", "b=b.npy x.npy", "both.npz", "b.pb x=x.npy"])
def test_run(ask, inputs):
    assert ask(f"run model.onnx {inputs} -o out.npz")[1]["outputs"]["file"]["shape"] == [2, 3]
    np.testing.assert_array_equal(np.load("out.npz")["file"], X * 2 + B, strict=True)


def test_run_saves_every_kind_of_output_without_pickling(ask):
    save("""kinds (float[2, 3] x) => (seq(float) rows, string[2, 3] text, bfloat16[2, 3] short) {
        rows = SplitToSequence(x)  whole = Cast<to=7>(x)  text = Cast<to=8>(whole)  short = Cast<to=16>(x) }""")
    ask("run model.onnx x.npy")
    saved = np.load("outputs.npz")
    assert (saved["rows/1"].tolist(), saved["text"][0, 0], saved["short"].tolist()) == ([[0, 1, 2]], "-3", X.tolist())


def test_bench(ask, device, tmp_path):
    text, facts = ask(f"bench model.onnx --shape x=5,3 --runs 2 --trace trace.json --device {device}")
    assert list(facts["ms"]) == ["ggml_py", "onnxruntime"] and "onnxruntime" in text
    assert {node["where"] for node in facts["nodes"]} == {device}
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert events and all({"name", "ph", "ts", "dur", "pid", "tid"} <= event.keys() for event in events)


def test_check(ask, device):
    assert ask(f"check model.onnx b=b.npy --device {device}")[1]["errors"]["file"] < 1e-6
    save(NOISY)
    text, facts = ask(f"check model.onnx --device {device}", status=1)
    assert facts["node"]["name"] == "dice" and "'dice'" in text


def test_convert(ask):
    model = onnx.parser.parse_model(f"{HEADER} wide (float[n, 256] x) => (float[n, 256] y) {{ y = MatMul(x, w) }}")
    weights = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.save(model, "model.onnx")
    np.save("x.npy", weights[:2])
    assert ask("convert model.onnx model.gguf --weights q8_0")[1]["bytes"] < weights.nbytes / 3
    assert ask("inspect model.gguf")[1]["operators"] == {"MatMul": 1}
    ask("run model.gguf x.npy")
    expected = weights[:2] @ weights
    np.testing.assert_allclose(np.load("outputs.npz")["y"], expected, atol=0.01 * expected.max())
    assert ask("check model.onnx --weights q8_0", status=1)[1]["node"]["operator"] == "MatMul"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run absent.onnx", "does not exist"),
        ("inspect bad.onnx", "no ONNX model"),
        ("run model.onnx x.npy", "nothing is fed for 'b'"),
        ("run model.onnx x.npy b.npy b.npy", "more arrays than inputs"),
        ("run model.onnx both.npz b.pb", "given twice"),
        ("run model.onnx x=both.npz", "holds 2 arrays"),
        ("run model.onnx absent.npy", "absent.npy"),
        ("run model.onnx bad.npy", "cannot read"),
        ("run model.onnx bad.npz", "cannot read"),
        ("run model.onnx bad.pb", "cannot read"),
        ("run model.onnx model.onnx", ".npy, .npz or .pb"),
        ("run model.onnx both.npz -o absent/out.npz", "absent/out.npz"),
        ("bench model.onnx --device tpu", "tpu"),
        ("convert model.onnx ./model.onnx", "the model itself"),
        ("convert model.onnx out.gguf --weights q9", "q9"),
        ("bench model.onnx --runs 0", "positive"),
        ("check model.onnx --shape z=1", "--shape names ['z']"),
        ("check model.onnx --shape x=1,-3", "is not like"),
        ("inspect model.onnx --shape x=1,4", "axis 1 differs"),
    ],
)
def test_an_error_is_one_line(capsys, line, cause):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(line.split()))
    printed = capsys.readouterr()
    assert cause in printed.err and printed.err.count("\n") == 1 and not printed.out


def test_the_manual():
    lines = re.findall(r"^ggml-py (.*)", (Path(__file__).parents[2] / "docs/command-line.md").read_text(), re.MULTILINE)
    assert lines and not any(main(line.split()) for line in lines)
