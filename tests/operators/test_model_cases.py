"""The whole models of onnx's test suite: the `simple` ones, and the `light` image classifiers."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from ggml_py.onnx import backend

QUICK = ("test_squeezenet",)


def tensors(paths):
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in sorted(paths)]


@pytest.mark.parametrize("case", load_model_tests(kind="simple"), ids=lambda case: case.name)
def test_simple(case, device):
    folder = Path(case.model_dir)
    outputs = backend.run_model(folder / "model.onnx", tensors(folder.glob("*_0/input_*.pb")), device)
    Runner.assert_similar_outputs(tensors(folder.glob("*_0/output_*.pb")), outputs, case.rtol, case.atol)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=case.name, marks=[] if case.name in QUICK else pytest.mark.slow)
        for case in load_model_tests(kind="real")
    ],
)
def test_light(case, device):
    path = Path(onnx.__file__).parent.parent / case.url
    model = backend.prepare(path, device)
    (shape,) = (each.shape for each in model.session.get_inputs())
    ramp = np.linspace(0, 1, np.prod(shape), endpoint=False, dtype=np.float32).reshape(shape)
    Runner.assert_similar_outputs(
        tensors(path.parent.glob(f"{path.stem}_output_*.pb")), model.run(ramp), case.rtol, case.atol
    )
