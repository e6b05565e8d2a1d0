"""Each family of language models, as onnxruntime-genai's builder writes it: a prompt, and then some steps."""

import copy

import numpy as np
import onnx
import onnxruntime
import pytest
from families import FAMILIES, VOCABULARY, build, save_checkpoint
from onnx.helper import make_node

import ggml_py as gg

pytestmark = pytest.mark.slow
PROMPT, WINDOW = 13, 8
TOKENS = np.random.default_rng(0).integers(3, VOCABULARY, (1, PROMPT + 4))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """Its name, its checkpoint, and the logits that transformers gives."""
    import torch

    folder = tmp_path_factory.mktemp(request.param)
    with torch.no_grad():
        return request.param, folder, save_checkpoint(request.param, folder)(torch.from_numpy(TOKENS)).logits.numpy()


def built(family, precision, provider):
    folder = family[1] / f"{provider}-{precision}"
    if not folder.exists():
        build(family[1], folder, precision, provider, "accuracy_level=1")  # or activations would be rounded
    return folder / "model.onnx"


def logits_of(session, family):
    settings, inputs = FAMILIES[family[0]][1], {each.name: each for each in session.get_inputs()}
    sizes = {"batch_size": 1, "past_sequence_length": 0, "past_sliding_length": WINDOW}
    sizes["kv_cache_dim"] = settings.get("head_dim", 16)
    state = {
        name: np.zeros([sizes.get(size, size) for size in each.shape], np.float16 if "16" in each.type else np.float32)
        for name, each in inputs.items()
        if name.startswith("past")
    }
    outputs, logits = [name.replace("past_key_values", "present").replace("past", "present") for name in state], []
    for start, end in (0, PROMPT), *((at, at + 1) for at in range(PROMPT, TOKENS.size)):
        feeds = state | {"input_ids": TOKENS[:, start:end], "attention_mask": np.ones((1, end), np.int64)}
        if "position_ids" in inputs:
            leading = (3, 1) if len(inputs["position_ids"].shape) == 3 else (1,)
            feeds["position_ids"] = np.tile(np.arange(start, end), (*leading, 1))
        result, *present = session.run(["logits", *outputs], feeds)
        state = dict(zip(state, present))
        logits.append(result)
    return np.concatenate(logits, 1, dtype=np.float32)


def error(actual, expected):
    return np.abs(actual - expected).max() / np.abs(expected).max()


def with_norms_apart(path):
    """ONNX Runtime's CPU provider refuses the norms of queries and keys inside attention."""
    model, nodes = onnx.load(path), []
    for node in model.graph.node:
        if node.op_type == "GroupQueryAttention" and len(node.input) > 14:
            (epsilon,) = (each for each in node.attribute if each.name == "qk_norm_epsilon")
            for at, gain in enumerate(node.input[14:]):
                x, size = node.input[at], next(each.dims[0] for each in model.graph.initializer if each.name == gain)
                nodes += [
                    make_node("Constant", [], [f"{x}.split"], value_ints=[0, 0, -1, size]),
                    make_node("Shape", [x], [f"{x}.shape"]),
                    make_node("Reshape", [x, f"{x}.split"], [f"{x}.heads"]),
                    make_node("SimplifiedLayerNormalization", [f"{x}.heads", gain], [f"{x}.norm"], epsilon=epsilon.f),
                    make_node("Reshape", [f"{x}.norm", f"{x}.shape"], [f"{x}.joined"]),
                ]
                node.input[at] = f"{x}.joined"
            del node.input[14:]
        nodes.append(copy.copy(node))
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model.SerializeToString()


FORMS = [("fp32", "cpu", 1e-4), ("int4", "cpu", 1e-4), ("fp16", "webgpu", 2e-2), ("int4", "webgpu", 2e-2)]


@pytest.mark.parametrize(("precision", "provider", "bound"), FORMS)
def test_logits_match_onnx_runtime(family, device, precision, provider, bound):
    if (family[0], precision) == ("gpt-oss", "int4"):
        pytest.skip("the builder needs the experts in MXFP4")
    path = built(family, precision, provider)
    expected = logits_of(onnxruntime.InferenceSession(with_norms_apart(path)), family)
    assert error(logits_of(gg.InferenceSession(path, device=device, host="forbid"), family), expected) < bound


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "lfm2", "lfm2-moe"], indirect=True)
def test_norms_inside_attention_match_transformers(family, device):
    session = gg.InferenceSession(built(family, "fp16", "webgpu"), device=device)
    assert error(logits_of(session, family), family[2]) < 2e-2
