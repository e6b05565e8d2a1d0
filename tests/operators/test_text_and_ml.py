"""Strings and `ai.onnx.ml`, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from node_trials import ML, assert_close, f32, i64, one_node, oracle, session_of, trials
from onnx import helper

WORDS = ("", "a", "Cat", "cat", "a b", " a  b ", "a,b,,c", ",", "né", "12")
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ")
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC")


def words(t, *shape):
    return t.random.choice(WORDS, shape).astype(object)


def ml(t, op, *inputs, opset=1, **settings):
    t.check(op, *inputs, domain=ML, opset=opset, terms=1, **settings)


def labels(t, count, ints="classlabels_ints"):
    return t.pick({ints: [10 + 3 * at for at in range(count)]}, {"classlabels_strings": WORDS[1 : count + 1]})


@trials(18)
def test_strings(t):
    t.check("StringConcat", words(t, 2, 3), words(t, 3))
    t.check("StringSplit", words(t, 2, 3), outputs=2, delimiter=t.maybe(","), maxsplit=t.maybe(1))
    t.check("RegexFullMatch", words(t, 9), pattern=t.pick(r"\w+", "(?i)cat", ".*b.*", r"\d*"))
    t.check("Gather", words(t, 3), i64([2, 0]))
    t.check("Equal", words(t, 9), words(t, 9))
    t.check("Cast", t.pick(t.floats(6, special=True) * 1e4, t.between(-(2**62), 2**62, 3)), to=onnx.TensorProto.STRING)
    t.check("Cast", np.array(["1e-3", "-INF", "NaN", "7", "+2.5"], object), to=onnx.TensorProto.FLOAT)


@trials(18)
def test_tf_idf(t):
    t.check(
        "TfIdfVectorizer",
        t.between(1, 3, *t.pick([9], [2, 9])),
        mode=t.pick("TF", "IDF", "TFIDF"),
        min_gram_length=t.int(1, 2),
        max_gram_length=t.int(2, 3),
        max_skip_count=t.int(0, 2),
        ngram_counts=[0, 2, 6],
        pool_int64s=[1, 2, 1, 2, 3, 1, 2, 3, 1],
        ngram_indexes=t.random.permutation(5),
        weights=t.maybe(t.floats(5)),
    )


@trials(12)
def test_features(t):
    x = t.floats(4, 3)
    ml(t, "Scaler", x, offset=t.floats(3), scale=t.floats(3))
    ml(t, "Normalizer", abs(x) * f32([[1], [0], [1], [1]]), norm=t.pick("MAX", "L1", "L2"))
    ml(t, "Binarizer", x, threshold=0.25)
    ml(
        t,
        "Imputer",
        t.floats(9, 3, special=True),
        imputed_value_floats=t.floats(t.pick(1, 3)),
        replaced_value_float=t.pick(np.nan, 0.0),
    )
    ml(t, "ArrayFeatureExtractor", t.pick(x, x[0]), t.between(0, 2, 2))
    ml(t, "FeatureVectorizer", x, -x, inputdimensions=t.ints(2, 2, 4))
    ml(t, "OneHotEncoder", words(t, 4, 1), cats_strings=WORDS[2:6])
    ml(t, "OneHotEncoder", x * 2, cats_int64s=[1, 0, -1])
    ml(
        t,
        "CategoryMapper",
        t.pick(words(t, 9), t.between(0, 5, 9)),
        cats_strings=WORDS[1:4],
        cats_int64s=[4, 2, 1],
        default_int64=-7,
        default_string="?",
    )
    ml(t, "LabelEncoder", words(t, 9), classes_strings=WORDS[1:4], default_int64=9, default_string="?")
    ml(t, "LabelEncoder", t.floats(20, special=True), opset=4, keys_floats=[np.nan, 0.0], values_int64s=[5, 6])
    ml(t, "ZipMap", x, **labels(t, 3, "classlabels_int64s"))


@pytest.mark.parametrize(
    ("op", "feed", "attributes"),
    [
        ("DictVectorizer", {"b": 2.5, "z": -1.0}, {"string_vocabulary": ["z", "a", "b"]}),
        ("CastMap", {3: 2.5, 1: -1.0}, {}),
        ("CastMap", {3: 2.5, 1: -1.0}, {"map_form": "SPARSE", "max_map": 5, "cast_to": "TO_INT64"}),
        ("CastMap", {3: 2.5, 1: -1.0}, {"cast_to": "TO_STRING"}),
    ],
)
def test_maps_as_inputs(device, op, feed, attributes):
    model, _ = one_node(op, f32(0), domain=ML, opset=1, **attributes)
    key = onnx.TensorProto.STRING if op == "DictVectorizer" else onnx.TensorProto.INT64
    model.graph.input[0].type.CopyFrom(helper.make_map_type_proto(key, helper.make_tensor_type_proto(1, None)))
    assert_close(session_of(model, device).run(None, {"x0": feed}), oracle(model).run(None, {"x0": feed}))


@trials(18)
def test_linear_models(t):
    x, count, transform = t.floats(5, 3), t.int(2, 4), t.pick(*TRANSFORMS)
    weights = {"coefficients": t.floats(3 * count), "intercepts": t.floats(count), "post_transform": transform}
    ml(t, "LinearRegressor", x, targets=count, **weights)
    ml(t, "LinearClassifier", x, outputs=2, **weights, **labels(t, count))
    ml(t, "LinearRegressor", x / 20, coefficients=[1.0, 1.0, 0.0], intercepts=[0.3], post_transform="PROBIT")


@trials(30)
def test_support_vector_machines(t):
    x, classes = t.floats(6, 3), t.int(2, 4)
    duels = classes * (classes - 1) // 2
    kernel = {
        "kernel_type": t.pick("LINEAR", "POLY", "RBF", "SIGMOID"),
        "kernel_params": [0.3, 0.5, 3.0],
        "support_vectors": t.floats(2 * classes * 3),
    }
    ml(
        t,
        "SVMRegressor",
        x,
        n_supports=2 * classes,
        coefficients=t.floats(2 * classes),
        rho=t.floats(1),
        one_class=t.int(0, 1),
        **kernel,
    )
    ml(
        t,
        "SVMClassifier",
        x,
        outputs=2,
        vectors_per_class=[2] * classes,
        rho=t.floats(duels),
        coefficients=t.floats(2 * classes * (classes - 1)),
        **kernel,
        **labels(t, classes),
        **t.pick({}, {"prob_a": -abs(t.floats(duels)), "prob_b": t.floats(duels)}),
    )


def forest(t, prefix, targets, weigh):
    """Three random trees, whose thresholds are small whole numbers."""
    nodes, votes = [], []
    modes, shift = t.pick((MODES, 0), (MODES, np.nan), (MODES[:4], 0), (MODES[:4], 2))  # each takes another way down

    def grow(tree, depth):
        node = {
            "treeids": tree,
            "nodeids": sum(each["treeids"] == tree for each in nodes),
            "modes": "LEAF",
            "featureids": t.int(0, 2),
            "values": float(t.pick(-1, shift, 1)),
            "truenodeids": 0,
            "falsenodeids": 0,
            "missing_value_tracks_true": t.int(0, 1),
        }
        nodes.append(node)
        if t.int(0, 3) >= depth:
            node.update(modes=t.pick(*modes), truenodeids=grow(tree, depth + 1), falsenodeids=grow(tree, depth + 1))
        else:
            votes.extend(
                {"treeids": tree, "nodeids": node["nodeids"], "ids": target, "weights": weigh(t.floats())}
                for target in range(targets)
            )
        return node["nodeids"]

    for tree in range(3):
        grow(tree, 0)
    return {
        f"{kind}_{key}": [row[key] for row in rows]
        for kind, rows in (("nodes", nodes), (prefix, votes))
        for key in rows[0]
    }


@trials(36)
def test_forests(t):
    x, count = np.rint(t.floats(12, 3, special=True)), t.int(1, 4)
    ml(
        t,
        "TreeEnsembleRegressor",
        x,
        opset=3,
        n_targets=count,
        base_values=t.maybe(t.floats(count)),
        aggregate_function=t.pick("SUM", "AVERAGE", "MIN", "MAX"),
        **forest(t, "target", count, float),
    )
    count, transform, weigh, base = t.pick(
        (1, "NONE", lambda weight: float(abs(weight) % 0.33), None),
        (1, "LOGISTIC", float, t.maybe([0.2])),
        (3, t.pick(*TRANSFORMS), float, t.maybe([0.1, 0.2, 0.3])),
    )
    ml(
        t,
        "TreeEnsembleClassifier",
        x,
        opset=3,
        outputs=2,
        post_transform=transform,
        base_values=base,
        **labels(t, max(count, 2), "classlabels_int64s"),
        **forest(t, "class", count, weigh),
    )
