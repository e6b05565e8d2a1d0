"""`LanguageModel` gives onnxruntime-genai's greedy tokens for each family that its builder writes."""

import json

import numpy as np
import pytest
from families import FAMILIES, VOCABULARY, build, save_checkpoint

import ggml_py as gg
from ggml_py.generation import batch

pytestmark = pytest.mark.slow
PROMPTS = [np.random.default_rng(size).integers(3, VOCABULARY, size).tolist() for size in (21, 5, 1)]
COUNT = 24
PENALTIES = 1.0, 10.0  # without one, a random Gemma only repeats the last token


def genai_tokens(folder, prompt, penalty):
    import onnxruntime_genai as genai

    model = genai.Model(str(folder))
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(do_sample=False, max_length=len(prompt) + COUNT, repetition_penalty=penalty)
    generator = genai.Generator(model, parameters)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return [token for token in generator.get_sequence(0)[len(prompt) :].tolist() if token != 2]  # the end


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    """Its folder, and the tokens that onnxruntime-genai gives."""
    checkpoint = tmp_path_factory.mktemp(request.param)
    save_checkpoint(request.param, checkpoint)
    build(checkpoint, folder := checkpoint / "built", "fp32", "cpu")
    config = json.loads((folder / "genai_config.json").read_text())
    if config["model"]["decoder"].get("sliding_window", {}).get("layers") == []:
        del config["model"]["decoder"]["sliding_window"]  # or its runtime gives a full cache a window's room, and fails
        (folder / "genai_config.json").write_text(json.dumps(config))
    return folder, {penalty: [genai_tokens(folder, each, penalty) for each in PROMPTS] for penalty in PENALTIES}


def test_greedy_tokens_alone_and_in_a_batch(family, device, monkeypatch):
    monkeypatch.setattr(batch, "CHUNK", 12)  # so that a prompt goes in chunks, and windows evict
    model = gg.LanguageModel(family[0], device=device, host="forbid")
    for penalty, expected in family[1].items():
        settings = {"max_tokens": COUNT, "temperature": 0, "repetition_penalty": penalty}
        assert [list(model.generate(each, **settings)) for each in PROMPTS] == expected
        stream = model.generate(PROMPTS, **settings)
        assert list(stream) and [reply.tokens for reply in stream.replies] == expected
    assert len({token for tokens in expected for token in tokens}) > 10
