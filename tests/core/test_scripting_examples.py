import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from operator_cases.drawing import softmax
from operator_cases.elementwise import UNARY
from operator_cases.rows import standardised

import ggml_py as gg
from examples import gpt2, property_test
from ggml_py.testing import assert_close

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_depthwise_raw(run):
    assert "[6. 9. 9. 6.]" in run("depthwise_raw.py")


def test_embedding_lookup(run, device):
    printed = run("embedding_lookup.py", device)
    assert "[[12. 13. 14.]\n [ 3.  4.  5.]]" in printed and "index 5 is not from 0 to 4" in printed


def test_quantized_product(run, device):
    errors = [float(error) for error in re.findall(r"error (\S+)", run("quantized_product.py", device))]
    assert len(errors) == 4 and all(np.less(errors, [1e-6, 1e-3, 1e-2, 1e-1]))


def test_train_spirals(run, device, tmp_path):
    assert int(re.search(r"accuracy (\d+)%", run("train_spirals.py", device, tmp_path / "loss.png"))[1]) >= 95
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_property_test(gpu):
    property_test.test_depthwise_convolution()
    property_test.test_broadcast_product()


def test_the_manual(gpu, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = (
        re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "scripting.md").read_text("utf-8"), re.DOTALL),
        {},
    )
    assert blocks
    for block in blocks:
        exec(block, names)


def numpy_gpt2(weights, tokens):
    """One layer of two heads."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        return standardised(x, 1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens].astype(np.float64) + weights["wpe.weight"][: len(tokens)]
    q, k, v = linear("h.0.attn.c_attn", norm("h.0.ln_1", x)).reshape(-1, 3, 2, 8).transpose(1, 2, 0, 3)
    shares = softmax(np.where(np.tri(len(tokens)), q @ k.mT / np.sqrt(8), -np.inf))
    x = x + linear("h.0.attn.c_proj", (shares @ v).swapaxes(0, 1).reshape(-1, 16))
    x = x + linear("h.0.mlp.c_proj", UNARY["gelu"](linear("h.0.mlp.c_fc", norm("h.0.ln_2", x))))
    return norm("ln_f", x) @ weights["wte.weight"].T


def test_a_tiny_gpt2_matches_numpy(device, tmp_path):
    shapes = {"wte": (50, 16), "wpe": (12, 16), "ln_f": (16,), "h.0.ln_1": (16,), "h.0.ln_2": (16,)}
    shapes |= {"h.0.attn.c_attn": (48, 16), "h.0.attn.c_proj": (16, 16)}
    shapes |= {"h.0.mlp.c_fc": (64, 16), "h.0.mlp.c_proj": (16, 64)}
    random, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        weights[f"{name}.weight"] = random.standard_normal(shape, np.float32) / 2
        weights[f"{name}.bias"] = random.standard_normal(shape[0], np.float32) / 2
    gg.write_gguf(tmp_path / "tiny.gguf", weights, {"gpt2.block_count": 1, "gpt2.attention.head_count": 2})
    model, expected = gpt2.GPT2(tmp_path / "tiny.gguf", device), numpy_gpt2(weights, [7, 3, 9, 40])
    assert_close(model.next_logits([7, 3, 9], 0), expected[2], 1e-5)
    assert_close(model.next_logits([40], 3), expected[3], 1e-5)


@pytest.mark.slow
def test_gpt2_gives_the_tokens_of_transformers(run, device, tmp_path):
    from transformers import AutoTokenizer, GPT2LMHeadModel

    prompt, name = "The meaning of life is", "openai-community/gpt2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), GPT2LMHeadModel.from_pretrained(name)
    expected = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=20, do_sample=False)[0]
    assert (
        run("gpt2.py", prompt, "--device", device, "--file", tmp_path / "gpt2.gguf")
        == tokenizer.decode(expected) + "\n"
    )
