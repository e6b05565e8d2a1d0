import io
import json
import os
import re
import signal
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
from platforms import WINDOWS, needs_links, needs_named_pipes, needs_terminal

from ggml_py import find_device
from ggml_py.backends.vulkan import commands
from ggml_py.backends.vulkan.device import gpu_for
from ggml_py.backends.vulkan.tuning import Tuning
from ggml_py.cli.__main__ import _parsed, main
from ggml_py.compiler import patterns
from ggml_py.ir import ops
from ggml_py.runtime import first_use, known_answers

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


def test_devices_says_what_to_install(monkeypatch):
    monkeypatch.setenv("VK_DRIVER_FILES", "absent.json")
    advice = b"driver from the GPU's maker" if WINDOWS else b"mesa-vulkan-drivers"
    assert advice in started("devices", stdout=subprocess.PIPE).communicate()[0]


def test_devices_check_reports_each_answer(ask, gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    right = known_answers.matmul_case(16, "plain")
    monkeypatch.setattr(first_use, "cases_for", lambda *_, **__: [right])
    text, facts = ask("devices --check")
    assert "every answer is right" in text and facts["checks"][0]["cases"][0]["passed"]
    assert facts["versions"]["numpy"] == np.__version__

    monkeypatch.setattr(first_use, "cases_for", lambda *_, **__: [right._replace(tolerance=0)])
    text, facts = ask("devices --check", status=1)
    assert re.search("WRONG +matmul, plain", text) and "generated kernels are not used" in facts["checks"][0]["verdict"]


def test_tune_keeps_the_fastest_candidate(ask, gpu, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shared = gpu_for(find_device(gpu))
    monkeypatch.setattr(shared, "tuning", Tuning(shared.driver))
    monkeypatch.setattr(commands, "seconds_without_start", lambda _: (2e-3, 1e-3, 3e-3)[shared.tuning.rank])
    save("product (float[70, 64] a, float[64, 80] b) => (float[70, 80] y) { y = MatMul(a, b) }")
    text, facts = ask(f"tune model.onnx --device {gpu} --candidates 3")
    ((kernel, before, after),) = (each.values() for each in facts["kernels"])
    assert (before, after) == (2, 1) and "1 of 1 kernels got faster" in text
    assert kernel in Tuning(shared.driver).winners
    assert main(f"check model.onnx --device {gpu}".split()) == 0


def test_tune_fails_if_the_winners_cannot_be_kept(gpu, monkeypatch, tmp_path, capsys):
    save("product (float[70, 64] a, float[64, 80] b) => (float[70, 80] y) { y = MatMul(a, b) }")
    monkeypatch.setattr(shared := gpu_for(find_device(gpu)), "tuning", Tuning(shared.driver))
    (tmp_path / "a file").touch()
    for variable, value, cause in ("XDG_CACHE_HOME", tmp_path / "a file", "a file"), ("GGML_PY_CACHE", "off", "is off"):
        monkeypatch.setenv(variable, str(value))
        assert main(f"tune model.onnx --device {gpu} --candidates 1".split()) == 2
        assert cause in capsys.readouterr().err


def test_tune_needs_a_gpu(capsys):
    assert main(["tune", "model.onnx", "--device", "cpu"]) == 2
    assert "only a GPU's generated kernels" in capsys.readouterr().err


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


@pytest.mark.parametrize(
    "inputs", ["x.npy b.npy", "b=b.npy x.npy", "both.npz", "b.pb x=x.npy", "x.npy --threads 1 b.npy"]
)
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
    assert facts["node"]["name"] == "dice" and "'dice'" in text and facts["pass"] is None


@pytest.mark.parametrize("name", ["drop_neutral", "normalization", "padded_conv"])
def test_check_names_a_faulty_pass(ask, device, monkeypatch, name):
    def faulty(node):
        return ops.elementwise("subtract", *node.inputs) if node.op == "add" else None

    passes = [each._replace(rule=faulty) if each.name == name else each for each in patterns.PASSES]
    monkeypatch.setattr(patterns, "PASSES", passes)
    text, facts = ask(f"check model.onnx --device {device}", status=1)
    assert facts["pass"] == name and f"pass '{name}'" in text
    assert ask(f"check model.onnx --device {device} --skip-pass {name}")[1]["pass"] is None


@pytest.mark.parametrize(
    "words", [["attention", "fusion"], ["attention,fusion"], ["attention, fusion,"], ["attention \r\nfusion\r", ""]]
)
def test_passes_to_skip_are_listed_as_people_type_them(words):
    options = [part for word in words for part in ("--skip-pass", word)]
    assert _parsed(["check", "model.onnx", *options]).skip_pass == ["attention", "fusion"]


@needs_links
def test_check_finds_the_node_in_a_hugging_face_cache(ask):
    blobs, snapshot = Path("models--a--b/blobs"), Path("models--a--b/snapshots/main")
    blobs.mkdir(parents=True), snapshot.mkdir(parents=True), Path("weights").mkdir()
    model = onnx.parser.parse_model(HEADER + NOISY.replace("Relu(x)", "Mul(x, w)"))
    model.graph.initializer.append(onnx.numpy_helper.from_array(B, "w"))
    onnx.save(model, blobs / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    for name in ("model.onnx", "data"):
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    assert ask(f"check {snapshot}/model.onnx", status=1)[1]["node"]["name"] == "dice"


def test_made_up_inputs_take_the_blame(ask, capsys):
    save("second (float[n] x) => (float y) <int64 at = {1}> { y = Gather(x, at) }")
    assert "give files or --shape" in ask("inspect model.onnx")[1]["not_run"]
    for command in ("bench", "check"):
        assert main([command, "model.onnx"]) == 2 and "give files or --shape" in capsys.readouterr().err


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
        ("run model.onnx both.npz -o absent/out.npz", "no folder absent"),
        ("bench model.onnx --device tpu", "tpu"),
        ("convert model.onnx ./model.onnx", "would be lost"),
        ("convert model.onnx out.gguf --weights q9", "q9"),
        ("bench model.onnx --runs 0", "positive"),
        ("run model.onnx both.npz --colour", "unrecognized arguments: --colour"),
        ("run model.onnx unclosed.npy", "cannot read"),
        ("run model.onnx both.npz -o model.onnx", "would be lost"),
        ("run model.onnx both.npz -o both.npz", "would be lost"),
        ("run model.onnx both.npz -o x.npy", "is no .npz file"),
        ("run model.onnx both.npz -o checkpoint.pt", "is no .npz file"),
        ("run model.onnx both.npz -o .", "cannot write '.'" if WINDOWS else "Is a directory"),
        ("run model.onnx x.npy -o both.npz", "nothing is fed"),
        ("bench model.onnx --trace b.pb", "is no trace"),
        ("convert model.onnx bad.onnx", "is no GGUF file"),
        ("check model.onnx --tolerance nan", "0 or more"),
        ("bench model.onnx --shape x=99999999999999999999,3", "cannot have the shape"),
        ("check model.onnx --shape z=1", "--shape names ['z']"),
        ("check model.onnx --shape x=1,-3", "is not like"),
        ("inspect model.onnx --shape x=1,4", "axis 1 differs"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(capsys, tmp_path, line, cause):
    Path("unclosed.npy").write_bytes(Path("x.npy").read_bytes().replace(b"3)", b"3 "))
    with zipfile.ZipFile("checkpoint.pt", "w") as archive:
        archive.writestr("data.pkl", "")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(line.split()))
    printed = capsys.readouterr()
    assert cause in printed.err and printed.err.count("\n") == 1 and not printed.out
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@needs_links
def test_an_earlier_result_is_replaced_through_its_link_and_stays_private(ask):
    Path("both.npz").chmod(0o600)
    Path("outputs.npz").symlink_to("both.npz")
    ask("run model.onnx x.npy b.npy")
    assert list(np.load("both.npz")) == ["file"] and Path("both.npz").stat().st_mode & 0o777 == 0o600


@needs_named_pipes
def test_a_pipe_is_written_to_and_stays_a_pipe():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        assert main(["run", "model.onnx", "both.npz", "-o", "pipe"]) == 0
        assert list(np.load(io.BytesIO(pipe.read()))) == ["file"] and Path("pipe").is_fifo()


@pytest.mark.parametrize("shape", ["5,3", "5x3", "[5, 3]", "(5, 3)"])
def test_spellings_of_a_shape(shape):
    assert _parsed(["bench", "model.onnx", "--shape", f"x={shape}"]).shape == [("x", [5, 3])]


@pytest.mark.parametrize("line", ["inspect", "run x.npy", "bench --runs 1", "check", "run"])
def test_names_do_not_steer_the_terminal(capsys, line):
    model = onnx.parser.parse_model(HEADER + "two (float[n, 3] x) => (float a, float b) { a = Neg(x)  b = Abs(x) }")
    for node, output in zip(model.graph.node, model.graph.output):
        node.name = node.output[0] = output.name = f"\x1b[2J\x9b\0{output.name}"
        output.type.tensor_type.ClearField("shape")
    onnx.save(model, "model.onnx")
    command, *rest = line.split()
    assert main([command, "model.onnx", *rest]) == (2 if line == "run" else 0)
    assert all(map(str.isprintable, "".join(capsys.readouterr()).split("\n")))
    if "x.npy" in rest:
        assert [each.tolist() for each in np.load("outputs.npz").values()] == [(-X).tolist(), abs(X).tolist()]


def test_converting_shows_a_bar(monkeypatch, capsys):
    model = onnx.parser.parse_model(f"{HEADER} wide (float[n, 64] x) => (float[n, 64] y) {{ y = MatMul(x, w) }}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(64, dtype=np.float32), "w"))
    onnx.save(model, "model.onnx")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["convert", "model.onnx", "model.gguf", "--weights", "q8_0"]) == 0
    assert re.search(r"matrices: +0%.* 0/1", capsys.readouterr().err)


def started(line, **streams):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.Popen([sys.executable, "-m", "ggml_py.cli", *line.split()], env=environment, **streams)


def test_what_the_terminal_cannot_encode_is_escaped(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    process = started("run model.onnx both.npz --device cpu -o é.npz", stdout=subprocess.PIPE)
    assert process.communicate()[0].startswith(b"Wrote \\xe9.npz")


def test_a_pipe_gets_utf_8(monkeypatch):
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    monkeypatch.setenv("LC_ALL", "C.UTF-8")  # which means nothing to Windows
    process = started("run model.onnx both.npz --device cpu -o 模型.npz", stdout=subprocess.PIPE)
    assert process.communicate()[0].startswith("Wrote 模型.npz".encode())


def test_a_closed_pipe_ends_it_quietly():
    with started("inspect model.onnx --device cpu", stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


@needs_terminal
def test_long_work_shows_a_clock_and_ctrl_c_loses_nothing(tmp_path):
    save("""endless (float[2, 3] x) => (float[2, 3] y) <int64 n = {100000000000}, bool go = {1}> {
        y = Loop(n, go, x) <body = step (int64 i, bool c, float[2, 3] v) => (bool d, float[2, 3] w) {
            d = Identity(c)  w = Neg(v) }> }""")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    import termios

    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    hearing = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # background jobs inherit a deaf ear
    with started("run model.onnx x.npy --device cpu -o both.npz", stderr=terminal, preexec_fn=hearing) as process:
        os.close(terminal)
        shown = b""
        while b"running: 00:" not in shown:
            shown += os.read(screen, 1000)
        process.send_signal(signal.SIGINT)
        assert process.wait(100) == 130
    os.close(screen)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_manual():
    lines = re.findall(
        r"^ggml-py (.*)", (Path(__file__).parents[2] / "docs/command-line.md").read_text("utf-8"), re.MULTILINE
    )
    assert lines and not any(main(line.split()) for line in lines)
