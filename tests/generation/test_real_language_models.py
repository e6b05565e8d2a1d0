"""Trained models give transformers' greedy tokens."""

import shutil

import pytest
from huggingface_hub import hf_hub_download
from tiny_decoders import user

import ggml_py as gg
from benchmarks import zoo

pytestmark = pytest.mark.slow
REPOSITORIES = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
PROMPTS = ["The three largest cities of Europe are", "Once", "def fibonacci(n):\n    if n < 2:\n        return n\n"]


@pytest.mark.parametrize("name", REPOSITORIES)
def test_greedy_tokens_are_those_of_transformers(name):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    reference = AutoModelForCausalLM.from_pretrained(REPOSITORIES[name], dtype=torch.float32)
    prompts = AutoTokenizer.from_pretrained(REPOSITORIES[name])(PROMPTS).input_ids
    model = gg.LanguageModel(zoo.path(name), device="cpu")
    for penalty in (1.0, 1.3):
        settings = {"max_new_tokens": 24, "do_sample": False, "eos_token_id": None, "repetition_penalty": penalty}
        expected = [reference.generate(torch.tensor([each]), **settings)[0, len(each) :].tolist() for each in prompts]
        assert [list(model.generate(each, max_tokens=24, repetition_penalty=penalty)) for each in prompts] == expected
        batch = model.generate(prompts, max_tokens=24, repetition_penalty=penalty)
        assert len(list(batch)) == 72 and [each.tokens for each in batch.replies] == expected


def test_a_chat_remembers_earlier_turns(device, tmp_path):
    from transformers import AutoTokenizer

    (tmp_path / "model.onnx").symlink_to(zoo.path("smollm2"))
    for name in ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(REPOSITORIES["smollm2"], name), tmp_path)
    model = gg.LanguageModel(tmp_path, device=device)
    messages = user("What is the capital of France? Answer in one sentence.")
    answer = "".join(model.chat(messages, max_tokens=30))
    assert "Paris" in answer
    messages += [{"role": "assistant", "content": answer}, *user("Which river flows through that city? Be brief.")]
    stream = model.chat(messages, max_tokens=30)
    assert "Seine" in "".join(stream) and stream.replies[0].cached_tokens > 40
    reference = AutoTokenizer.from_pretrained(REPOSITORIES["smollm2"])
    assert stream.replies[0].prompt == reference.apply_chat_template(messages, add_generation_prompt=True).input_ids
