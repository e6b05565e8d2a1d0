"""Random operators. The bounds are five standard errors or more, and the sessions are seeded."""

import math

import numpy as np
import onnx.parser
import pytest
from node_trials import assert_close, f32, one_node, session_of

COUNT = 40_000
HALVES = np.full((2, 200), 0.5, np.float32)
NODES = {
    "RandomNormal": ([], {"shape": [2, 200]}),
    "RandomUniform": ([], {"shape": [2, 200]}),
    "RandomNormalLike": ([HALVES], {}),
    "RandomUniformLike": ([HALVES], {}),
    "Bernoulli": ([HALVES], {}),
    "Multinomial": ([HALVES], {"sample_size": 50}),
    "Dropout": ([HALVES, f32(0.5), np.array(True)], {}),
}


def draws(device, op, *inputs, runs=1, session_seed=0, **settings):
    model, feeds = one_node(op, *inputs, **settings)
    session = session_of(model, device, seed=session_seed)
    return [session.run(None, feeds)[0] for _ in range(runs)]


def distance(sample, cdf):
    """Kolmogorov and Smirnov's statistic."""
    return abs(np.vectorize(cdf)(np.sort(sample.ravel())) - np.linspace(0, 1, sample.size)).max()


@pytest.mark.parametrize("fed", [True, False], ids=["fed", "constant"])
@pytest.mark.parametrize("op", NODES)
def test_runs_differ_and_seeds_repeat(device, op, fed):
    def three(session_seed, seed=None):
        return [
            each.tobytes()
            for each in draws(
                device,
                op,
                *NODES[op][0],
                runs=3,
                session_seed=session_seed,
                seed=seed,
                fed=lambda position: fed and position == 0,
                **NODES[op][1],
            )
        ]

    a, b = (7, 8) if op == "Dropout" else (7.0, 7.5)
    assert three(None, a) == three(None, a) and three(1) == three(1)
    assert len({*three(None, a), *three(None, b), *three(1), *three(2), *three(None), *three(None)}) == 18


def test_normal(device):
    (sample,) = draws(device, "RandomNormal", shape=[COUNT], mean=3.0, scale=2.0)
    assert distance(sample, lambda x: (1 + math.erf((x - 3) / 2 / math.sqrt(2))) / 2) < 0.015


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_uniform_excludes_its_upper_end(device, dtype):
    (sample,) = draws(device, "RandomUniformLike", np.zeros(COUNT, dtype), low=-2.0, high=6.0)
    assert sample.dtype == dtype and sample.min() >= -2 and sample.max() < 6
    assert distance(sample, lambda x: (x + 2) / 8) < 0.015


def test_bernoulli(device):
    chances = f32([0, 0.1, 0.75, 1])
    (sample,) = draws(device, "Bernoulli", np.tile(chances, (COUNT, 1)), dtype=onnx.TensorProto.BOOL)
    assert sample.dtype == bool and not sample[:, 0].any() and sample[:, 3].all()
    np.testing.assert_allclose(sample.mean(0), chances, atol=0.012)


def test_multinomial(device):
    logits = f32([[0, 1, -np.inf, 2], [500, 500, 500, 499]])
    (sample,) = draws(device, "Multinomial", logits, sample_size=COUNT)
    powers = np.exp(logits - logits.max(1, keepdims=True))
    assert sample.dtype == np.int32 and 2 not in sample[0]
    np.testing.assert_allclose(
        [np.bincount(row) / COUNT for row in sample], powers / powers.sum(1)[:, None], atol=0.013
    )


def test_dropout_drops_only_in_training(device):
    x = f32(range(1, COUNT + 1))
    model, feeds = one_node("Dropout", x, f32(0.25), np.array(True), outputs=2, fed=lambda _: True)
    session = session_of(model, device, seed=0)
    y, kept = session.run(None, feeds)
    assert abs(kept.mean() - 0.75) < 0.012
    assert_close(y, x * kept / 0.75)
    assert_close(session.run(None, feeds | {"x2": np.array(False)}), [x, np.ones(COUNT, bool)])


def test_each_node_and_iteration_has_one_draw_of_its_own(device):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[N] x) => (float[N] a, float[N] b, float[N] twice, float[3,N] rows) <int64 three = {3}> {
            a = RandomNormalLike(x)
            b = RandomNormalLike(x)
            twice = Add(a, a)
            rows = Loop(three, "") <body = step (int64 i, bool going) => (bool going, float[N] row) {
                row = RandomNormalLike(x)
            }>
        }""")
    session = session_of(model, device, seed=0)
    for length in (1000, 2000):
        a, b, twice, rows = session.run(None, {"x": np.zeros(length, np.float32)})
        assert_close(twice, 2 * a)
        np.testing.assert_allclose(np.corrcoef([a, b, *rows]), np.eye(5), atol=0.16)
