"""Every model of the zoo under precision="fast", on real inputs, against ONNX Runtime."""

import itertools
import time

import ml_dtypes
import numpy as np
import pytest
from cut_models import KOKORO, cuts, exposed, pinned, pins

import ggml_py as gg
from benchmarks import zoo
from benchmarks.accuracy import TOLERANCE, model_error, reference_session
from ggml_py.backends.cpu import CpuTarget
from ggml_py.backends.onednn.library import find_library
from ggml_py.compiler import pipeline, precision
from ggml_py.compiler.gains import has_weights
from ggml_py.compiler.passes import Pass
from ggml_py.ir import ops
from ggml_py.ir.node import ancestors

pytestmark = pytest.mark.slow
MOST_INPUTS = 250


@pytest.fixture
def narrow_layers(device, monkeypatch):
    """For each layer with weights, whether it may round. A CPU without bfloat16 does so in a rewrite."""
    layers, passes = {}, CpuTarget.passes

    def amplifiers(nodes, *arguments):
        wide = set(ancestors(found := precision.amplifiers(nodes, *arguments)))
        layers.update((node.origin, node not in wide) for node in nodes if has_weights(node) and not node.is_constant)
        return found

    def rounded(node):
        if not (has_weights(node) and layers.get(node.origin)):
            return None
        short = np.dtype(ml_dtypes.bfloat16)
        return ops.with_inputs(node, [ops.cast(ops.cast(each, short), each.dtype) for each in node.inputs])

    monkeypatch.setattr(pipeline, "amplifiers", amplifiers)
    if device == "cpu" and not ((library := find_library()) and library.has_bfloat16):
        monkeypatch.setattr(CpuTarget, "half_roundoff", lambda _: precision.BFLOAT16_ROUNDOFF)
        monkeypatch.setattr(CpuTarget, "passes", lambda *arguments: [*passes(*arguments), Pass("rounded", rounded)])
    return layers


def errors_of(name, device):
    from benchmarks.real_feeds import SERIES

    checked, given = cuts(name) if name in (*KOKORO, "minilm-int8") else (set(), set())
    tensors = [*sorted(checked), *sorted(given)]
    model, reference = exposed(name, tensors) if tensors else zoo.path(name), None
    with gg.InferenceSession(model, device=device, precision="fast") as session:
        for feeds in itertools.islice(SERIES[name](), MOST_INPUTS):
            actual = session.run(None, feeds)
            ours = dict(zip(tensors, actual[len(actual) - len(tensors) :]))
            assert not any(np.isnan(each).any() for each in actual)
            reference = reference or reference_session(pinned(model, ours) if ours else model, optimise=not ours)
            expected, count = reference.run(None, feeds | pins(ours)), len(actual) - len(given)
            yield model_error(name, actual[:count], expected[:count])


@pytest.mark.parametrize("name", zoo.MODELS)
def test_real_inputs(name, device, narrow_layers, request):
    errors, seconds = [], request.config.getoption("--model-seconds")
    for error in errors_of(name, device):
        errors.append(error)
        if len(errors) == 1:  # loading and planning are not counted
            deadline = time.monotonic() + seconds
        if time.monotonic() > deadline:
            break
    narrow = f"{sum(narrow_layers.values())} of {len(narrow_layers)} layers narrow"
    print(f"\n{name} on {device}: {len(errors)} inputs, worst error {max(errors):.1e}, {narrow}")
    assert max(errors) <= TOLERANCE["fast"]
    wide = list(narrow_layers.values()).count(False)
    if name == "minilm":
        assert wide == 0
    if (name, device) == ("resnet50", "gpu"):
        assert wide == 1  # which reads the pixels
