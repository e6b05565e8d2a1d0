"""Drawn tokens fit the distribution that sorting the whole vocabulary in float64 gives."""

import numpy as np
import pytest
from tiny_decoders import save_bigram

import ggml_py as gg

SETTINGS = [
    {"temperature": 0.7},
    {"temperature": 1.5, "top_k": 12},
    {"temperature": 1.2, "top_p": 0.6},
    {"temperature": 1.3, "min_p": 0.05},
    {"temperature": 2, "top_k": 40, "top_p": 0.7, "min_p": 0.02},
    {"temperature": 2, "top_p": 0.2, "min_p": 0.01},
]


def probabilities(logits, temperature, top_k=None, top_p=1, min_p=0):
    order = np.argsort(-logits)[:top_k]
    weights = np.exp((logits[order] - logits.max()) / temperature)
    weights *= (np.cumsum(weights) - weights < top_p * weights.sum()) & (weights >= min_p)
    return np.bincount(order, weights / weights.sum(), len(logits))


def check_fit(tokens, expected):
    """Pearson's test at about one in a million. Rare tokens are pooled, in their order, until 10 are expected."""
    counts = np.bincount(tokens, minlength=len(expected))
    assert not counts[expected == 0].any()
    order = np.argsort(expected)
    pools = np.unique(np.cumsum(expected[order]) * len(tokens) // 10, return_inverse=True)[1]
    seen, wanted = (np.bincount(pools, each[order]) for each in (counts, expected * len(tokens)))
    seen, wanted = seen[wanted > 0], wanted[wanted > 0]
    freedom = len(seen) - 1
    assert freedom >= 3
    spread = 2 / 9 / freedom  # Wilson and Hilferty's approximation
    assert ((seen - wanted) ** 2 / wanted).sum() < freedom * (1 - spread + 4.75 * spread**0.5) ** 3


def random_logits(size):
    logits = np.random.default_rng(size).normal(0, 2.5, size)
    logits[-1], logits[5:9] = logits.max() + 0.1, -np.inf
    return np.float32(logits).astype(float)


@pytest.fixture(scope="module")
def model(device, tmp_path_factory):
    path = save_bigram(random_logits(2999)[None], tmp_path_factory.mktemp("unigram") / "model.onnx")
    return gg.LanguageModel(path, device=device, host="forbid")


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda each: "-".join(each))
def test_draws_fit_the_distribution(model, settings):
    tokens = list(model.generate([0], max_tokens=200 if model.device.is_gpu else 1000, seed=1, **settings))
    check_fit(tokens, probabilities(random_logits(2999), **settings))


@pytest.mark.slow
@pytest.mark.parametrize("settings", [*SETTINGS, {"temperature": 3, "top_k": 1000}], ids=lambda each: "-".join(each))
def test_draws_from_the_largest_vocabulary(settings, device, tmp_path):
    if device == "gpu" and settings.get("top_k") == 1000:
        pytest.skip("a software device takes minutes to sort so many")
    logits = random_logits(262_144)
    model = gg.LanguageModel(save_bigram(logits[None], tmp_path / "model.onnx"), device=device, host="forbid")
    count = 100 if device == "gpu" else 5000
    check_fit(list(model.generate([0], max_tokens=count, seed=1, **settings)), probabilities(logits, **settings))


@pytest.mark.parametrize(
    "settings", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}, {"temperature": 1e-60}]
)
def test_the_extremes_are_greedy(model, settings):
    assert set(model.generate([0], max_tokens=5, **settings)) == {2998}


def test_the_repetition_penalty(device, tmp_path):
    """More tokens than the feed of those seen first has room for; logits of both signs."""
    logits = np.float32(np.random.default_rng(0).permutation(np.linspace(-2, 2, 530)))
    for shift in (0, -3):
        scores, tokens = logits + np.float32(shift), np.argsort(logits)[:500].tolist()
        model = gg.LanguageModel(save_bigram(scores[None], tmp_path / "model.onnx"), device=device, host="forbid")
        drawn = list(model.generate(tokens, max_tokens=40, repetition_penalty=1.5))
        for _ in drawn:
            penalised = np.where(scores < 0, scores * 1.5, scores / 1.5)
            tokens.append(int(np.where(np.isin(np.arange(530), tokens), penalised, scores).argmax()))
        assert drawn == tokens[500:] and len(set(drawn)) > 12


def test_top_k_of_more_tokens_than_are_possible(tmp_path):
    logits = np.full(9001, -np.inf)
    logits[[17, 9000]] = 0
    model = gg.LanguageModel(save_bigram(logits[None], tmp_path / "model.onnx"), device="cpu")
    assert set(model.generate([0], max_tokens=40, top_k=20, seed=0)) == {17, 9000}
