"""Standing in for onnxruntime. The swap lives in the module path and the environment, which workers inherit."""

import functools
import importlib
import os
import re
import sys
from pathlib import Path
from types import ModuleType

from ggml_py.errors import InvalidArgument, InvalidState

STAND_IN = str(Path(__file__).with_name("stand_in"))
_VARIABLES = {"device": "GGML_PY_ORT_DEVICE", "precision": "GGML_PY_ORT_PRECISION"}
_TOOLS = re.compile(r"(?:onnxruntime|ggml_py\.ort)\.(backend|datasets|quantization|tools|training|transformers\.\w+)")


def install(device: str = "auto", precision: str = "exact") -> None:
    """Make `import onnxruntime` give `ggml_py.ort`, here and in processes started from now on.

    Every session then has this device and precision, whatever providers its maker asks for.
    """
    if (imported := sys.modules.get("onnxruntime")) and imported.__name__ != "ggml_py.ort":
        raise InvalidState(
            "the real onnxruntime is already imported; call ggml_py.ort.install() before importing anything that "
            "uses it, or start the program with `python -m ggml_py.ort script.py`"
        )
    # Looking the device up would start Vulkan, which workers that are forked later could then not use.
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|gpu(:[0-9]+)?", device):
        raise InvalidArgument(f'device must be "auto", "cpu", "gpu" or "gpu:N", not {device!r}')
    if precision not in ("exact", "fast"):
        raise InvalidArgument(f'precision must be "exact" or "fast", not {precision!r}')
    os.environ.update({_VARIABLES["device"]: device, _VARIABLES["precision"]: precision})
    inherited = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", STAND_IN)]
    os.environ["PYTHONPATH"] = os.pathsep.join([STAND_IN, *inherited])
    sys.path[:] = [STAND_IN, *_real_path()]
    take_over()


def take_over() -> None:
    sys.modules["onnxruntime"] = importlib.import_module("ggml_py.ort")
    if _LackingTools not in sys.meta_path:
        sys.meta_path.append(_LackingTools)


def overrides() -> dict[str, str]:
    """The session keywords that `install` has fixed."""
    return {keyword: os.environ[name] for keyword, name in _VARIABLES.items() if name in os.environ}


def lacking(name: str) -> str:
    return f"ggml_py.ort, which stands in for onnxruntime, has no {name}; use the real one for that, in another program"


@functools.cache
def real_runtime() -> ModuleType | None:
    """ONNX Runtime itself, even while we stand in for it. None if it is not installed."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if STAND_IN not in sys.path:
        return _import_runtime()
    path, ours = sys.path[:], _forget_runtime()
    sys.path[:] = _real_path()
    try:
        return _import_runtime()
    finally:
        _forget_runtime()
        sys.modules.update(ours)
        sys.path[:] = path


def _real_path() -> list[str]:
    return [each for each in sys.path if each != STAND_IN]


def _import_runtime() -> ModuleType | None:
    try:
        return importlib.import_module("onnxruntime")
    except ModuleNotFoundError as error:
        if error.name != "onnxruntime":
            raise
        return None


def _forget_runtime() -> dict[str, ModuleType]:
    return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "onnxruntime"}


class _LackingTools:
    """The last finder, so it hears only of modules that are absent."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None, /) -> None:
        if tool := _TOOLS.fullmatch(name):  # `from onnxruntime import tools` asks by our own name
            raise ModuleNotFoundError(lacking(f"onnxruntime.{tool[1]}"), name=f"onnxruntime.{tool[1]}")
