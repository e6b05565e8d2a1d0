"""The code on every page runs, and every link and command names something that exists."""

import copy
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

import ggml_py as gg
from ggml_py.onnx import registry
from ggml_py.onnx.operators import activations

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# The blocks of these build on each other or need a process of their own. Their subjects' tests run them.
RUN_ELSEWHERE = "arrays.md", "language-models.md", "migrating.md", "onnxruntime.md", "scripting.md"
HEADER = '<ir_version: 10, opset_import: ["": 18]>'
CLASSIFIER = """classifier (float[batch, 3, 224, 224] pixel_values) => (float[batch, 3, 1, 1] logits) {
    logits = GlobalAveragePool(pixel_values) }"""
DECODER = """decoder (int64[1, 1] input_ids, float[1, 3, n, 64] past)
    => (float[1, 1, 64] logits, float[1, 3, m, 64] present)
    <int64[4] sizes = {1, 3, 1, 64}, int64[1] heads = {1}> {
    token = Cast<to=1>(input_ids)  key = Expand(token, sizes)  present = Concat<axis=2>(past, key)
    logits = ReduceSum<keepdims=0>(key, heads) }"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "block",
    [
        pytest.param(block, id=page.name)
        for page in PAGES
        if page.name not in RUN_ELSEWHERE
        for block in blocks(page, "python")
    ],
)
def test_a_block_runs(block, gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "OPERATORS", copy.deepcopy(registry.OPERATORS))  # a block declares one
    onnx.save(onnx.parser.parse_model(HEADER + CLASSIFIER), "model.onnx")
    taken_for_granted = vars(activations) | {
        "gg": gg,
        "np": np,
        "pixels": np.ones((1, 3, 224, 224), np.float32),
        "image": np.ones((2, 3, 6, 8), np.float32),
        "weights": np.ones((3, 1, 3, 3), np.float32),
        "session": gg.InferenceSession(onnx.parser.parse_model(HEADER + DECODER), device=gpu),
        "token": np.array([[1]]),
    }
    exec(block, taken_for_granted)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_commands_lead_somewhere(page):
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", text):
        target = page.parent / (file or page.name)
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{file}#{anchor}"
    for file in re.findall(r"(?<![\w/])(?:examples|tests|benchmarks|vendor|ggml_py)/[\w/]+\.py", text):
        assert (ROOT / file).exists(), file
    for module in re.findall(r"python -m ([\w.]+)", text):
        assert find_spec(module), module
