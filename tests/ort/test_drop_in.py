import multiprocessing
import os
import pickle
import queue
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from platforms import WINDOWS, needs_fork, only_windows

import ggml_py as gg
import ggml_py.ort as ort

ROOT = Path(__file__).parents[2]
MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 18], metadata_props: ["alphabet": "abc"]>
    pair (float[n, 2] x, float[2] b) => (float[n, 2] sum, float[n, 2] minus) <float[2] b = {1, 2}> {
        sum = Add(x, b)  minus = Neg(x) }""").SerializeToString()
X = np.float32([[1, 2], [3, 4]])
SUM = [[2, 4], [4, 6]]
CPU = ["CPUExecutionProvider"]


@pytest.fixture
def python(tmp_path):
    """Runs a script beside model.onnx."""
    (tmp_path / "model.onnx").write_bytes(MODEL)

    def run(script, *launcher):
        (tmp_path / "script.py").write_text(script)
        command, environment = (
            [sys.executable, *launcher, "script.py", "--flag"],
            os.environ | {"PYTHONPATH": str(ROOT)},
        )
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)

    return run


def observed(runtime):
    options, run_options = runtime.SessionOptions(), runtime.RunOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level, options.intra_op_num_threads = 3, 2
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
    session = runtime.InferenceSession(MODEL, options, [(CPU[0], {})], disabled_optimizers=[])
    ports = [*session.get_inputs(), *session.get_outputs(), *session.get_overridable_initializers()]
    binding, results = session.io_binding(), queue.Queue()
    binding.bind_ortvalue_input("x", runtime.OrtValue.ortvalue_from_numpy(X))
    binding.bind_output("minus")
    session.run_with_iobinding(binding)
    session.run_async(["sum"], {"x": X}, lambda *given: results.put((given[0][0].tolist(), *given[1:])), "mine")
    return [
        [(port.name, port.type, port.shape) for port in ports],
        session.get_modelmeta().custom_metadata_map,
        session.get_providers(),
        session.get_provider_options(),
        session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning"),
        session.run(["minus"], {"x": X}, run_options)[0].tolist(),
        binding.get_outputs()[0].numpy().tolist(),
        results.get(timeout=60),
        runtime.get_device(),
        np.asarray(binding.get_outputs()[0]).tolist(),
        np.from_dlpack(runtime.OrtValue.from_dlpack(X)).tolist(),
        (session._model_path, session._model_bytes, session._providers, session._provider_options),
    ]


def test_a_session_behaves_as_the_real_one():
    assert observed(ort) == observed(onnxruntime)


@pytest.mark.parametrize(
    "name", ["GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder", "OrtAllocatorType", "OrtMemType"]
)
def test_enums_have_the_real_values(name):
    assert all(int(getattr(getattr(onnxruntime, name), each.name)) == each for each in getattr(ort, name))


def stopped(runtime):
    options = runtime.RunOptions()
    options.terminate = True
    return options


@pytest.mark.parametrize(
    "mistake",
    [
        lambda runtime: runtime.InferenceSession("absent.onnx"),
        lambda runtime: runtime.InferenceSession(b"nonsense"),
        lambda runtime: runtime.InferenceSession(MODEL).run(None, {}),
        lambda runtime: runtime.InferenceSession(MODEL).run_async(None, {}, print, None),
        lambda runtime: runtime.InferenceSession(MODEL).run(None, {"x": X[:, :1]}),
        lambda runtime: runtime.InferenceSession(MODEL).run(None, {"x": X, "y": X}),
        lambda runtime: runtime.InferenceSession(MODEL).run(["absent"], {"x": X}),
        lambda runtime: runtime.InferenceSession(MODEL).run(None, {"x": X}, stopped(runtime)),
    ],
)
def test_a_mistake_raises_what_the_real_one_raises(mistake):
    with pytest.raises(Exception, match=r".") as theirs:
        mistake(onnxruntime)
    kind = ValueError if theirs.type is ValueError else getattr(ort.capi._pybind_state, theirs.type.__name__)
    with pytest.raises(kind) as ours:
        mistake(ort)
    assert isinstance(ours.value, gg.Error) and isinstance(ours.value, ValueError) == (kind is ValueError)


def test_a_failed_async_run_reaches_the_callback():
    faults = queue.Queue()
    ort.InferenceSession(MODEL).run_async(None, {"x": X[0]}, lambda _, __, fault: faults.put(fault), None)
    assert "rank 1" in faults.get(timeout=60)


def test_providers_choose_the_device(gpu):
    session = ort.InferenceSession(MODEL, None, ["VulkanExecutionProvider", *CPU], [{"device_id": 0}, {}])
    assert (session.device.name, session.get_providers()[0]) == ("gpu:0", "VulkanExecutionProvider")
    assert session.run(["sum"], {"x": X})[0].tolist() == SUM
    with pytest.warns(UserWarning, match="OpenVINO"):
        session.set_providers(["OpenVINOExecutionProvider", *CPU])
    assert session.get_providers() == CPU
    assert ort.InferenceSession(MODEL, None, ["CUDAExecutionProvider"]).device == gg.InferenceSession(MODEL).device
    assert "CUDA" not in str(ort.get_available_providers() + ort.get_all_providers())


@pytest.mark.filterwarnings("ignore:.*provider")
@pytest.mark.parametrize(
    "spelling", [(CPU[0],), ([[CPU[0], {}]],), ([(CPU[0],), *CPU],), (CPU, {"a": 1}), (CPU, [{}, {}])]
)
def test_misspelled_providers_run_as_on_the_real_one(spelling):
    for runtime in (onnxruntime, ort):
        assert runtime.InferenceSession(MODEL, None, *spelling).get_providers() == CPU


def test_tuning_is_accepted():
    for runtime in (onnxruntime, ort):
        memory = runtime.OrtMemoryInfo(
            "Cpu", runtime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, runtime.OrtMemType.DEFAULT
        )
        runtime.create_and_register_allocator(memory, runtime.OrtArenaCfg(0, -1, -1, -1))
        options = runtime.SessionOptions()
        options.intra_op_num_threads = -1
        session = runtime.InferenceSession(MODEL, options, CPU)
        session.set_tuning_results(session.get_tuning_results())
        assert session.run(["sum"], {"x": X})[0].tolist() == SUM and options in {options}


def test_options_that_would_change_results_are_refused():
    with pytest.raises(gg.Error, match="initializers"):
        ort.SessionOptions().add_initializer("b", ort.OrtValue.ortvalue_from_numpy(X[0]))


WORKERS = """
import importlib.metadata, importlib.util, multiprocessing, subprocess, sys
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

def work():
    assert InvalidArgument is onnxruntime.errors.InvalidArgument and importlib.util.find_spec("onnxruntime")
    assert importlib.metadata.version("onnxruntime") == onnxruntime.__version__
    onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])

if __name__ == "__main__":
    assert sys.argv == ["script.py", "--flag"]
    work()
    with multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver").Pool(1) as pool:
        pool.apply(work)
    subprocess.run([sys.executable, "-c", "import script; script.work()"], check=True)
"""


def test_the_swap_and_its_settings_reach_workers(python, gpu):
    done = python(WORKERS, "-m", "ggml_py.ort", "--device", gpu, "--precision", "fast")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("running model.onnx on gpu:0") == done.stderr.count("precision fast") == 3


def test_the_real_runtime_stays_within_reach_and_lacking_tools_say_so(python):
    done = python("""
import ggml_py.ort
from ggml_py.cli.__main__ import main
ggml_py.ort.install("cpu")
assert main(["check", "model.onnx"]) == 0 and ggml_py.ort.swap.real_runtime().__name__ == "onnxruntime"
try:
    from onnxruntime import tools
except ImportError as error:
    print(error)
from onnxruntime.quantization import quantize_dynamic
""")
    assert "has no onnxruntime.tools" in done.stdout
    assert "stands in for onnxruntime, has no onnxruntime.quantization" in done.stderr
    assert "ggml_py: running" not in done.stderr


def test_the_launcher_finds_commands_and_names_what_it_cannot_find(python, tmp_path, monkeypatch):
    (command := tmp_path / "bin" / "tool").parent.mkdir()
    command.write_text("import onnxruntime; print(onnxruntime.__name__)")
    command.chmod(0o755)
    if WINDOWS:  # as conda installs a command
        command.rename(command.with_name("tool-script.py"))
        shutil.copy(sys.executable, command.with_suffix(".exe"))
    monkeypatch.setenv("PATH", str(command.parent))
    assert python("", "-m", "ggml_py.ort", "tool").stdout == "ggml_py.ort\n"
    assert "not written in Python" in python("", "-m", "ggml_py.ort", sys.executable).stderr
    assert "neither a file nor a command" in python("", "-m", "ggml_py.ort", "absent").stderr
    assert "no module named 'absent'" in python("", "-m", "ggml_py.ort", "-m", "absent").stderr


@only_windows
def test_the_launcher_runs_a_command_that_pip_installed(python, tmp_path, monkeypatch):
    from pip._vendor.distlib.scripts import ScriptMaker

    (tmp_path / "tools.py").write_text("import onnxruntime, sys\ndef main(): print(onnxruntime.__name__, sys.argv[1:])")
    (folder := tmp_path / "Scripts").mkdir()
    ScriptMaker(None, str(folder)).make("tool = tools:main")
    (folder / "batch.cmd").write_text("@echo off")
    monkeypatch.setenv("PATH", str(folder))
    assert python("", "-m", "ggml_py.ort", "tool").stdout == "ggml_py.ort ['script.py', '--flag']\n"
    assert "not written in Python" in python("", "-m", "ggml_py.ort", "batch").stderr


def test_installing_too_late_says_what_to_do():
    with pytest.raises(gg.InvalidState, match="before importing"):
        ort.install()


@pytest.mark.parametrize("runtime", [gg, ort])
def test_a_session_pickles_with_its_settings(runtime, device, tmp_path, monkeypatch):
    (tmp_path / "model.onnx").write_bytes(MODEL)
    for source in ("model.onnx", MODEL, onnx.load_from_string(MODEL)):
        monkeypatch.chdir(tmp_path)
        session = runtime.InferenceSession(source, device=device, input_shapes={"x": [2, 2]})
        monkeypatch.chdir(ROOT)
        copy = pickle.loads(pickle.dumps(session))
        assert (type(copy), copy.device, copy.get_inputs()[0].shape) == (type(session), session.device, [2, 2])
        assert copy.run(["sum"], {"x": X})[0].tolist() == SUM
    session.close()
    with pytest.raises(gg.InvalidState):
        pickle.dumps(session)


def test_a_session_runs_in_a_spawned_worker(device):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        result = pool.apply_async(gg.InferenceSession(MODEL, device=device).run, (["sum"], {"x": X}))
        assert result.get(300)[0].tolist() == SUM


@needs_fork
def test_a_forked_worker_runs_on_the_cpu_and_is_refused_the_gpu(python, gpu):
    done = python("""
import multiprocessing, numpy as np, ggml_py as gg
sessions = {device: gg.InferenceSession("model.onnx", device=device, threads=2) for device in ("cpu", "gpu")}
def work(device):
    return sessions[device].run(["sum"], {"x": np.ones((1 << 19, 2), np.float32)})[0][-1].tolist()
work("cpu")
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply_async(work, ["cpu"]).get(100), work("cpu"))
    pool.apply_async(work, ["gpu"]).get(100)
""")
    assert done.stdout == "[2.0, 3.0] [2.0, 3.0]\n" and "forked after Vulkan had started" in done.stderr


def test_the_manual(python):
    pages = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("onnxruntime.md", "migrating.md"))
    done = python("\n".join(re.findall(r"```python\n(.*?)```", pages, re.DOTALL)))
    assert done.returncode == 0 and "[[2., 4.]]" in done.stdout and "ggml_py: running model.onnx" in done.stderr
