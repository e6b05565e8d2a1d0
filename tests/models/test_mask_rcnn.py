"""torchvision's Mask R-CNN: loops, branches, NonMaxSuppression, RoiAlign and many sizes that depend on the data."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from onnxruntime import quantization

import ggml_py as gg
from benchmarks import feeds, zoo
from benchmarks.accuracy import TOLERANCE, model_error, reference_session

pytestmark = pytest.mark.slow

# torchvision works only with the one build of torch that it was made for, so the export has its own environment.
EXPORTERS = ["torch==2.14.1", "torchvision==0.29.1", "onnx"]


def picture(seed, height=160, width=192):
    return {"image": feeds.image("image", 0)(np.random.default_rng(seed), 1, height, width)["image"][0]}


@pytest.fixture(scope="module")
def float32():
    target = zoo.location("mask-rcnn")
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            python, draft = Path(folder, "bin", "python"), Path(folder, target.name)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            subprocess.run([python, "-m", "pip", "install", "-q", "--no-compile", *EXPORTERS], check=True)
            np.save(draft.with_suffix(".npy"), picture(0)["image"])
            subprocess.run([python, Path(__file__).with_name("export_mask_rcnn.py"), draft], check=True)
            draft.replace(target)
    return target


class Pictures(quantization.CalibrationDataReader):
    def __init__(self):
        self.left = [picture(1), picture(0)]

    def get_next(self):
        return self.left.pop() if self.left else None


@pytest.fixture(scope="module")
def int8(float32, tmp_path_factory):
    target = tmp_path_factory.mktemp("mask-rcnn") / "int8.onnx"
    quantization.quantize_static(
        float32,
        target,
        Pictures(),
        quant_format=quantization.QuantFormat.QOperator,
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["Conv", "Gemm", "MatMul"],
        per_channel=True,
        reduce_range=True,  # without VNNI, ONNX Runtime saturates on weights of more than 7 bits
    )
    return target


def both_results(file, device):
    """Boxes, labels, scores and masks, ours and then ONNX Runtime's, for pictures of two sizes."""
    reference = reference_session(file)
    with gg.InferenceSession(file, device=device) as session:
        return [(session.run(None, each), reference.run(None, each)) for each in (picture(1), picture(2, 176, 128))]


def test_float32(float32, device):
    for actual, expected in both_results(float32, device):
        assert actual[1].tolist() == expected[1].tolist() != []
        assert model_error("mask-rcnn", actual, expected) <= TOLERANCE["exact"]


def test_int8(int8, device):
    """RoiAlign's sums differ in their last bit, which takes a few values in a million to the next int8 level.

    The heads spread that to about a level everywhere, so detections are compared as a user would see them.
    """
    for (boxes, labels, scores, masks), expected in both_results(int8, device):
        assert labels.tolist() == expected[1].tolist() != []
        assert abs(boxes - expected[0]).max() < 1  # pixel
        assert abs(scores - expected[2]).max() < 0.02
        ours, theirs = masks > 0.5, expected[3] > 0.5
        assert (ours & theirs).sum() > 0.98 * (ours | theirs).sum()
