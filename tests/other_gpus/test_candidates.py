"""Which of its configurations a kernel takes, and that the others are right too."""

from typing import NamedTuple

import numpy as np
import pytest

import ggml_py as gg
from benchmarks.language_models.decoder import Decoder, some_tokens
from benchmarks.language_models.onnx_twin import write_onnx
from benchmarks.language_models.presets import PRESETS
from benchmarks.language_models.weights import RandomWeights
from ggml_py import array as xp
from ggml_py.backends.vulkan.kernel import Limits
from ggml_py.backends.vulkan.registers import Chooser, spills_in
from ggml_py.backends.vulkan.tuning import Choice, Tuning
from tests.compiler.plan_trials import assert_close, wide

pytestmark = pytest.mark.usefixtures("own_cache")


class Needs(NamedTuple):
    count: int

    def registers(self, subgroup_size):
        return self.count


CANDIDATES = [Needs(200), Needs(100), Needs(150), Needs(60)]


@pytest.mark.parametrize(
    ("statistics", "spills"),
    [
        ("SGPRs: 128\nVGPRs: 256\nSpilled SGPRs: 9\nSpilled VGPRs: 31\n", 31),
        ("Spilled SGPRs: 9\nSpilled VGPRs: 0\n", 0),
        ("Instructions: 900\nSpills: 12\nFills: 40\n", 12),
        ("Spills to memory: 2\nSpills to reg: 7\n", 2),
        ("scratchMemUsageInBytes: 64\n", 64),
        ("Register Count: 255\n", None),
    ],
)
def test_a_driver_s_statistics(statistics, spills):
    assert spills_in(statistics) == spills


def choices(registers, most_without_spills, tuning=None):
    """In each round of lowering."""
    limits = Limits(32, 8, 1 << 15, None, False, False, registers=registers)
    chooser, chosen = Chooser(limits, tuning or Tuning("none")), []
    while not chosen or chooser.rejects_any(lambda _, spirv: spirv[0] > most_without_spills):
        chosen += chooser.choose("node", "problem", CANDIDATES)[0]
        chooser.note("node", "chosen", bytes(chosen[-1:]))
        chooser.note("node", "a later kernel", bytes([255]))
    return chosen


@pytest.mark.parametrize(
    ("registers", "most_without_spills", "expected"),
    [(256, 254, [200]), (128, 254, [100]), (10, 254, [60]), (256, 120, [200, 100]), (256, 0, [200, 100, 60])],
)
def test_the_first_that_fits_is_taken_until_none_spills(registers, most_without_spills, expected):
    assert choices(registers, most_without_spills) == expected


def timed(tuning, *seconds):
    rounds = []
    for rank, each in enumerate(seconds):
        with tuning.trying(rank) as found:
            tuning.note(Choice("problem", repr(tuning.preferred("problem", CANDIDATES))), each)
        rounds.append(found)
    return tuning.keep_winners(rounds)


@pytest.mark.parametrize(
    ("seconds", "winner"), [((10, 12, 7, 8), 2), ((10, 9.9, 11), 0), ((10, 11, 12, 13, 5), 3)], ids=str
)
def test_a_clear_winner_is_kept_for_that_device(seconds, winner):
    assert timed(Tuning("device"), *seconds) == {"problem": (10, min(seconds) if winner else 10)}
    assert Tuning("device").preferred("problem", CANDIDATES) == CANDIDATES[winner]
    assert Tuning("device").preferred("another", CANDIDATES) == CANDIDATES[0]
    assert Tuning("another").preferred("problem", CANDIDATES) == CANDIDATES[0]


def test_tuning_again_can_restore_the_guess():
    timed(Tuning("device"), 10, 5)
    timed(Tuning("device"), 10, 15)
    assert Tuning("device").preferred("problem", CANDIDATES) == CANDIDATES[0]


def test_two_processes_keep_each_other_s_winners():
    first, second = Tuning("device"), Tuning("device")
    timed(first, 10, 5)
    second.keep_winners([{Choice("another", "guess"): 1}])
    assert Tuning("device").preferred("problem", CANDIDATES) == CANDIDATES[1]


def test_a_winner_must_fit_too():
    timed(tuning := Tuning("device"), 10, 10, 5)
    assert (choices(256, 254, tuning), choices(128, 254, tuning), choices(256, 120, tuning)) == (
        [150],
        [100],
        [150, 100],
    )


@pytest.fixture
def tuning(shared_gpu, own_cache, monkeypatch):
    monkeypatch.setattr(shared_gpu, "tuning", Tuning("test"))
    return shared_gpu.tuning


def configurations(tuning, rank, function, expected, *arguments):
    """What `explain` times at this rank, once the result is seen to be right."""
    with tuning.trying(rank) as seconds:
        jitted = gg.jit(function, device="gpu")
        assert_close(jitted(*arguments), expected)
        jitted.explain(*arguments)
    return list(seconds)


X, Y = np.random.default_rng(0).standard_normal((2, 70, 70), np.float32)


def test_a_winner_is_used(gpu, tuning):
    (guess,), (other,) = (configurations(tuning, rank, xp.matmul, wide(X) @ Y, X, Y) for rank in range(2))
    assert guess.problem == other.problem and guess != other
    before = gg.jit(xp.matmul, device=gpu).explain(X, Y)
    tuning.keep_winners([{guess: 2}, {other: 1}])
    after = gg.jit(xp.matmul, device=gpu).explain(X, Y)
    assert [step.what for step in before] != [step.what for step in after]


def test_a_kernel_that_spills_is_replaced(gpu, shared_gpu, pretend, monkeypatch):
    pretend(shares_memory=True, core_count=1)
    asked, x = [], np.tile(X, (11, 1))[:, :64]
    monkeypatch.setattr(shared_gpu, "spills", lambda label, _: asked.append(label) or len(asked) == 1)
    product = gg.jit(xp.matmul, device=gpu)
    assert_close(product(x, x.T), wide(x) @ x.T)
    assert asked[0].startswith("matmul") and not product.explain(x, x.T)[0].what.startswith(asked[0])


def test_each_form_of_thin_attention(tuning, pretend):
    pretend(is_software=False, core_count=1)
    q, k, v = (np.random.default_rng(n).standard_normal((3, n, m, 24), "f") for n, m in ((2, 1), (1, 77), (1, 77)))
    v = v[:, :, ::-1].copy()
    weights = np.exp(wide(q) @ k.mT / np.sqrt(24))
    expected = weights / weights.sum(-1, keepdims=True) @ v
    tried = {choice for rank in range(5) for choice in configurations(tuning, rank, xp.attention, expected, q, k, v)}
    assert len(tried) == 5


def test_each_form_of_matvec(tuning, pretend):
    pretend(is_software=False, core_count=4)
    w = np.random.default_rng(0).standard_normal((2000, 70), np.float32)
    x = np.random.default_rng(1).standard_normal((3, 2000), np.float32)
    tried = {choice for rank in range(5) for choice in configurations(tuning, rank, lambda x: x @ w, wide(x) @ w, x)}
    assert len(tried) == 5


def test_a_decoder_on_the_leanest_kernels(gpu, pretend, tmp_path):
    pretend(is_software=False, registers=1)
    write_onnx(RandomWeights(PRESETS["tiny"]._replace(layers=1)), "q4f32", path := tmp_path / "model.onnx")
    logits = []
    for decoder in Decoder(path, device=gpu), Decoder(path, reference=True):
        decoder.start([70], room=128)
        logits.append(np.stack([decoder.step(some_tokens(1, 1, seed)) for seed in range(2)]))
    assert_close(*logits)
