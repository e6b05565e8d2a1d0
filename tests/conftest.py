import os
import sys
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import ggml_py as gg
from ggml_py.backends.vulkan.device import gpu_for
from ggml_py.ir.node import Node
from ggml_py.runtime.runtime import Runtime
from ggml_py.runtime.serialization import NotData, dumps, loads

# These use the build's tools, which run only on Linux.
if sys.platform != "linux":
    collect_ignore = ["other_gpus/test_spills.py", "raw/test_build.py", "raw/test_generated.py"]

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Or a faulty kernel would be replaced, and its tests would pass. test_first_use.py turns it on.
os.environ["GGML_PY_GPU_CHECK"] = "off"

# The `device` fixture is a plain string, so examples may share it.
QUICK = settings(max_examples=25, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.register_profile("quick", QUICK)
settings.register_profile("thorough", QUICK, max_examples=1000, derandomize=False)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption("--saved-plans", action="store_true", help="run each plan only after saving and reading it")
    parser.addoption("--kernels", default="auto", help='what "auto" stands for, such as ggml')
    parser.addoption("--model-seconds", type=float, default=10, help="the time that each model gets for real inputs")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Vulkan's validation layer only prints what it finds."""
    report = yield
    if report.passed and report.when == "call" and "Validation Error" in report.capstdout:
        report.outcome, report.longrepr = "failed", "Vulkan's validation layer found an error"
    return report


@pytest.fixture(scope="session")
def gpu():
    """The name of the Vulkan device. Without one the test is skipped, or fails in CI."""
    if not any(device.is_gpu for device in gg.devices()):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("no Vulkan device; ./run_tests.sh sets up a software one")
    return "gpu"


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def device(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else "cpu"


@pytest.fixture
def shared_gpu(gpu):
    return gpu_for(gg.find_device(gpu))


@pytest.fixture
def pretend(shared_gpu, monkeypatch):
    """Changes some of the GPU's limits, for functions and sessions that are made afterwards."""
    return lambda **limits: monkeypatch.setattr(shared_gpu, "limits", shared_gpu.limits._replace(**limits))


@pytest.fixture(autouse=True)
def no_plans_from_disk(monkeypatch):
    """Tests patch the compiler, so a plan that another test has saved is not the one that they mean."""
    monkeypatch.setattr(Runtime, "identity", lambda _: None)


class _LargeConstants(list):
    def name_of(self, value):
        if isinstance(value, Node) and value.op == "constant" and value.size > 1024:
            self.append(value)
            return len(self) - 1
        return None

    find = list.__getitem__

    def __bool__(self):
        return True


@pytest.fixture(autouse=True, scope="session")
def saved_plans(request):
    compile_ = Runtime.compile

    def through_bytes(*arguments):
        plan, constants = compile_(*arguments), _LargeConstants()
        try:
            content = dumps(plan, constants)
        except NotData:
            return plan
        return loads(content, constants)

    with mock.patch.object(
        Runtime, "compile", through_bytes if request.config.getoption("--saved-plans") else compile_
    ):
        yield


@pytest.fixture(autouse=True, scope="session")
def default_kernels(request):
    """The host takes what ggml lacks, so it is never forbidden."""
    start = Runtime.__init__

    def with_other_default(*arguments, kernels="auto", **settings):
        start(*arguments, kernels=chosen if kernels == "auto" else kernels, **settings)
        arguments[0]._options = arguments[0]._options._replace(forbids_host=False)

    chosen = request.config.getoption("--kernels")
    with mock.patch.object(Runtime, "__init__", start if chosen == "auto" else with_other_default):
        yield
