"""Small graphs for the faults that people report against ONNX runtimes.

Each case gives a model and its runs, (feeds, expected). They are played in order on one session and compared after the
last. Expected values are numpy's in float64 or int64, or literals.
"""

import numpy as np
import onnx.parser
import pytest
from node_trials import I64_MAX, I64_MIN, assert_close, f32, i64, session_of
from onnx import helper, numpy_helper

CASES = {}


def _case(fn):
    CASES[fn.__name__] = fn
    return fn


def _build(opset, text, runs, **initializers):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]>\n{text}')
    for name, value in initializers.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    dtypes = [helper.tensor_dtype_to_np_dtype(o.type.tensor_type.elem_type) for o in model.graph.output]
    return model, [
        ({k: np.array(v) for k, v in feeds.items()}, [np.array(e, t) for e, t in zip(expected, dtypes, strict=True)])
        for feeds, expected in runs
    ]


def f64(v):
    return np.array(v, np.float64)


def _normal(rng, *shape):
    return f32(rng.standard_normal(shape))


def _softmax(x, axis=-1):
    e = np.exp(f64(x) - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def _sigmoid(x):
    return 1 / (1 + np.exp(-x))


def _conv(x, w, strides, dilations, pads, group=1):
    rank = x.ndim - 2
    x = np.pad(f64(x), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])])
    size = [(n - d * (k - 1) - 1) // s + 1 for n, k, s, d in zip(x.shape[2:], w.shape[2:], strides, dilations)]
    y = np.zeros((len(x), len(w), *size))
    for m, c, *tap in np.ndindex(w.shape):
        window = [slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in zip(tap, dilations, size, strides)]
        channel = m // (len(w) // group) * w.shape[1] + c
        y[:, m] += x[(slice(None), channel, *window)] * float(w[(m, c, *tap)])
    return y


def _conv_transpose(x, w, strides, dilations, pads, output_padding, group=1):
    rank, size = x.ndim - 2, x.shape[2:]
    full = [
        (n - 1) * s + d * (k - 1) + 1 + p
        for n, s, d, k, p in zip(size, strides, dilations, w.shape[2:], output_padding)
    ]
    y = np.zeros((len(x), w.shape[1] * group, *full))
    for c, m, *tap in np.ndindex(w.shape):
        window = [slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, n, s in zip(tap, dilations, size, strides)]
        channel = c // (len(w) // group) * w.shape[1] + m
        y[(slice(None), channel, *window)] += f64(x[:, c]) * float(w[(c, m, *tap)])
    return y[(..., *[slice(a, n - b) for a, b, n in zip(pads[:rank], pads[rank:], full)])]


def _pool(x, reduce, size, kernel, strides, pads, fill=np.nan):
    """reduce skips NaN; explicit padding holds fill, and cells beyond it never count."""
    rank = x.ndim - 2
    x = np.pad(f64(x), [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])], constant_values=fill)
    y = np.zeros((*x.shape[:2], *size))
    for at in np.ndindex(*size):
        window = [slice(i * s, i * s + k) for i, s, k in zip(at, strides, kernel)]
        y[(..., *at)] = reduce(x[(..., *window)], axis=tuple(range(2, x.ndim)))
    return y


@_case
def absent_optional_inputs():
    """An omitted input is not a zero or an empty list: Clip bounds, Squeeze axes, ReduceSum axes."""
    x = 3 * _normal(np.random.default_rng(1), 1, 3, 1, 5)
    text = """g (float[1,3,1,5] x) => (float[1,3,1,5] no_min, float[1,3,1,5] zero_min, float[1,3,1,5] no_max,
                                       float[3,5] squeezed, float total, float[1,3,1,5] untouched) {
        no_min = Clip(x, "", two)
        zero_min = Clip(x, zero, two)
        no_max = Clip(x, zero)
        squeezed = Squeeze(x)
        total = ReduceSum<keepdims=0>(x)
        untouched = ReduceSum<keepdims=0, noop_with_empty_axes=1>(x, no_axes)
    }"""
    expected = [np.minimum(x, 2), np.clip(x, 0, 2), np.maximum(x, 0), x[0, :, 0], f64(x).sum(), x]
    return _build(13, text, [({"x": x}, expected)], zero=f32(0), two=f32(2), no_axes=i64([]))


@_case
def opset11_softmax_squeeze_resize():
    """Opset 11: Softmax flattens from its axis (default 1), Squeeze axes are attributes, Resize takes empty roi."""
    x = _normal(np.random.default_rng(2), 2, 3, 1, 4)
    text = """g (float[2,3,1,4] x) => (float[2,3,1,4] by_default, float[2,3,1,4] from_axis2, float[1,2,3,4,1] moved,
                                       float[2,3,1,5] floored, float[2,3,1,5] rounded) {
        by_default = Softmax(x)
        from_axis2 = Softmax<axis=2>(x)
        flat = Squeeze<axes=[-2]>(x)
        moved = Unsqueeze<axes=[-1,0]>(flat)
        floored = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, empty, scales)
        rounded = Resize(x, empty, scales)
    }"""
    expected = [
        _softmax(x.reshape(2, 12)).reshape(x.shape),
        _softmax(x.reshape(6, 4)).reshape(x.shape),
        x.reshape(1, 2, 3, 4, 1),
        x[..., [0, 0, 1, 2, 3]],
        x[..., [0, 1, 1, 2, 3]],
    ]
    return _build(11, text, [({"x": x}, expected)], empty=f32([]), scales=f32([1, 1, 1, 1.25]))


@_case
def slice_sentinels_negative_indices():
    """Slice with INT64_MAX/INT64_MIN ends and negative steps; Gather with negative fed and rank-0 indices."""
    x, picks = _normal(np.random.default_rng(3), 3, 7, 5), i64([[-1, 0], [-7, 3]])
    text = """g (float[3,7,5] x, int64[2,2] picks) => (float[3,7,3] tail, float[3,4,5] backwards,
                                                       float[3,2,2,5] taken, float[3,7] last) {
        tail = Slice(x, minus3, highest, minus1)
        backwards = Slice(x, minus1, lowest, minus2, minus2)
        taken = Gather<axis=-2>(x, picks)
        last = Gather<axis=-1>(x, final)
    }"""
    expected = [x[..., -3:], x[:, ::-2], x[:, picks], x[..., -1]]
    return _build(
        13,
        text,
        [({"x": x, "picks": picks}, expected)],
        highest=i64([I64_MAX]),
        lowest=i64([I64_MIN]),
        minus1=i64([-1]),
        minus2=i64([-2]),
        minus3=i64([-3]),
        final=i64(-1),
    )


@_case
def int64_hash_div_mod():
    """int64 hashing past 2^24, 2^31 and 2^53 feeds a lookup; Div truncates, Mod takes the divisor's sign."""
    ids = i64([2**24 + 1, 2**31 + 5, -(2**33) - 9, 40_000_000_003, -13, 13, -20, 0])
    by, table = i64([3, -7, 10, 1000, 4, -4, -6, 5]), _normal(np.random.default_rng(4), 101, 3)
    text = """g (int64[8] ids, int64[8] by) => (int64[8] mixed, float[8,3] rows, int64[8] quotient, int64[8] modulo) {
        scaled = Mul(ids, factor)
        mixed = Add(scaled, salt)
        bucket = Mod(mixed, buckets)
        rows = Gather(table, bucket)
        quotient = Div(ids, by)
        modulo = Mod(ids, by)
    }"""
    mixed = ids * 15_485_863 + 12_346
    expected = [mixed, table[mixed % 101], np.sign(ids * by) * (abs(ids) // abs(by)), ids % by]
    return _build(
        17,
        text,
        [({"ids": ids, "by": by}, expected)],
        factor=i64(15_485_863),
        salt=i64(12_346),
        buckets=i64(101),
        table=table,
    )


@_case
def kv_cache_from_empty():
    """A cache starts at length 0, grows, then restarts: shapes change on every run and one comes back."""
    rng, runs = np.random.default_rng(5), []
    text = """g (float[B,2,P,8] past, float[B,2,T,8] x) => (float[B,2,S,8] present, float[B,2,T,8] y) {
        present = Concat<axis=-2>(past, x)
        keys = Transpose<perm=[0,1,3,2]>(present)
        scores = MatMul(x, keys)
        weights = Softmax(scores)
        y = MatMul(weights, present)
    }"""
    for batch, old, new in [(1, 0, 5), (1, 5, 1), (1, 6, 1), (3, 0, 2), (2, 33, 4), (1, 5, 1)]:
        past, x = _normal(rng, batch, 2, old, 8) / 2, _normal(rng, batch, 2, new, 8) / 2
        present = f64(np.concatenate([past, x], 2))
        runs.append(({"past": past, "x": x}, [present, _softmax(x @ present.swapaxes(2, 3)) @ present]))
    return _build(17, text, runs)


@_case
def rank6_two_sided_broadcast():
    """A rank-6 Transpose with no mergeable axes, then Sub and Expand where both sides must stretch."""
    rng = np.random.default_rng(6)
    x, a, b = _normal(rng, 2, 6, 8, 5), _normal(rng, 2, 1, 2, 1, 3, 1), _normal(rng, 5, 1, 4, 1, 2)
    text = """g (float[2,6,8,5] x, float[2,1,2,1,3,1] a, float[5,1,4,1,2] b)
            => (float[2,5,2,4,3,2] y, float[2,5,3,4,2,2] grown) {
        tiles = Reshape(x, split)
        moved = Transpose<perm=[0,5,2,4,1,3]>(tiles)
        gap = Sub(a, b)
        y = Mul(gap, moved)
        grown = Expand(b, target)
    }"""
    y = (f64(a) - b) * x.reshape(2, 3, 2, 2, 4, 5).transpose(0, 5, 2, 4, 1, 3)
    return _build(
        17,
        text,
        [({"x": x, "a": a, "b": b}, [y, np.broadcast_to(b, (2, 5, 3, 4, 2, 2))])],
        split=i64([0, 3, 2, 2, 4, -1]),
        target=i64([2, 1, 3, 1, 2, 1]),
    )


@_case
def fully_masked_rows():
    """An additive -inf mask: a fully masked row is NaN after Softmax, and the graph's IsNaN guard zeroes it."""
    rng = np.random.default_rng(7)
    scores, v = _normal(rng, 2, 3, 6, 6), _normal(rng, 2, 3, 6, 4)
    keep = np.tril(np.ones((2, 1, 6, 6), bool))
    keep[1, ..., :2] = False
    text = """g (float[2,3,6,6] scores, bool[2,1,6,6] keep, float[2,3,6,4] v) => (float[2,3,6,4] y) {
        bias = Where(keep, zero, minus_inf)
        masked = Add(scores, bias)
        raw = Softmax(masked)
        undefined = IsNaN(raw)
        weights = Where(undefined, zero, raw)
        y = MatMul(weights, v)
    }"""
    e = np.exp(f64(scores)) * keep
    y = e / np.maximum(e.sum(-1, keepdims=True), 1e-300) @ v
    return _build(17, text, [({"scores": scores, "keep": keep, "v": v}, [y])], zero=f32(0), minus_inf=f32(-np.inf))


@_case
def matmul_beyond_f16():
    """float32 MatMul whose sums, then whose inputs, pass 65504; short mantissas, so only range is at stake."""
    rng, runs = np.random.default_rng(8), []
    w = f32(rng.integers(-3, 9, (128, 48)))
    for rows, step in [(40, 64), (1, 64), (40, 32768), (1, 32768)]:
        x = f32(rng.integers(-2, 9, (rows, 128)) * step)
        runs.append(({"x": x}, [f64(x) @ w]))
    return _build(17, "g (float[M,128] x) => (float[M,48] y) { y = MatMul(x, w) }", runs, w=w)


@_case
def layernorm_large_mean():
    """LayerNormalization of rows whose exactly representable mean dwarfs their spread; one row is constant."""
    rng = np.random.default_rng(9)
    half = rng.integers(-12, 13, (4, 32)) / 4
    spread = rng.permuted(np.concatenate([half, -half], 1), axis=1) * [[1], [1], [1], [0]]
    x, scale, bias = f32(spread + np.array([[0], [3000], [-20000], [777]])), _normal(rng, 64), _normal(rng, 64)
    y = spread / np.sqrt(spread.var(1, keepdims=True) + 1e-5) * scale + bias
    text = "g (float[4,64] x) => (float[4,64] y) { y = LayerNormalization(x, scale, bias) }"
    return _build(17, text, [({"x": x}, [y])], scale=scale, bias=bias)


@_case
def conv1d_batched_grouped():
    """Conv1d with batch 3: plain, grouped with dilation and uneven pads, and causal depthwise."""
    rng = np.random.default_rng(10)
    x, bias = _normal(rng, 3, 6, 17), _normal(rng, 5)
    w1, w2, w3 = _normal(rng, 5, 6, 3), _normal(rng, 4, 3, 3), _normal(rng, 6, 1, 4)
    text = """g (float[3,6,17] x) => (float[3,5,17] plain, float[3,4,9] grouped, float[3,6,17] causal) {
        plain = Conv<pads=[1,1]>(x, w1, bias)
        grouped = Conv<group=2, strides=[2], dilations=[2], pads=[1,3]>(x, w2)
        causal = Conv<group=6, pads=[3,0]>(x, w3)
    }"""
    expected = [
        _conv(x, w1, [1], [1], [1, 1]) + bias[:, None],
        _conv(x, w2, [2], [2], [1, 3], group=2),
        _conv(x, w3, [1], [1], [3, 0], group=6),
    ]
    return _build(17, text, [({"x": x}, expected)], w1=w1, w2=w2, w3=w3, bias=bias)


@_case
def convtranspose_output_padding():
    """Grouped ConvTranspose with batch 2, five channels a group, uneven pads and output_padding."""
    rng = np.random.default_rng(11)
    x, w, bias = _normal(rng, 2, 10, 4, 5), _normal(rng, 10, 3, 3, 2), _normal(rng, 6)
    text = """g (float[2,10,4,5] x) => (float[2,6,8,15] y) {
        y = ConvTranspose<group=2, strides=[2,3], pads=[1,1,1,0], output_padding=[1,2]>(x, w, bias)
    }"""
    y = _conv_transpose(x, w, [2, 3], [1, 1], [1, 1, 1, 0], [1, 2], group=2) + bias[:, None, None]
    return _build(17, text, [({"x": x}, [y])], w=w, bias=bias)


@_case
def pool_ceil_mode():
    """ceil_mode windows overhang the padding: count_include_pad counts pad cells but never the overhang."""
    x = _normal(np.random.default_rng(12), 2, 3, 6, 8) - 4
    text = """g (float[2,3,6,8] x) => (float[2,3,4,5] with_pad, float[2,3,4,5] without_pad, float[2,3,4,5] peak) {
        with_pad = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1>(x)
        without_pad = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
        peak = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)
    }"""
    geometry = ([4, 5], [3, 3], [2, 2], [1, 1, 1, 1])
    expected = [
        _pool(x, np.nanmean, *geometry, fill=0),
        _pool(x, np.nanmean, *geometry),
        _pool(x, np.nanmax, *geometry),
    ]
    return _build(19, text, [({"x": x}, expected)])


@_case
def ties_argmax_topk_round():
    """Ties: ArgMax takes the first (or the last when asked), TopK the lower index, Round the even neighbour."""
    x = f32(np.random.default_rng(13).integers(-7, 6, (4, 150)) / 2)
    x[3] = -0.5
    text = """g (float[4,150] x) => (int64[4] first, int64[4,1] last, float[4,20] top, int64[4,20] order,
                                     float[4,150] even) {
        first = ArgMax<axis=-1, keepdims=0>(x)
        last = ArgMax<axis=1, select_last_index=1>(x)
        top, order = TopK(x, k)
        even = Round(x)
    }"""
    order = np.argsort(-x, axis=1, kind="stable")[:, :20]
    expected = [x.argmax(1), 149 - x[:, ::-1].argmax(1)[:, None], np.take_along_axis(x, order, 1), order, np.rint(x)]
    return _build(17, text, [({"x": x}, expected)], k=i64([20]))


@_case
def quantise_ties_matmul_integer():
    """QuantizeLinear rounds ties to even before adding an odd zero point; MatMulInteger is exact past 2^24."""
    rng = np.random.default_rng(14)
    x, w = f32(rng.integers(-20, 560, (3, 1024)) / 8), rng.integers(128, 256, (1024, 5)).astype(np.uint8)
    text = """g (float[3,1024] x) => (uint8[3,1024] q, int32[3,5] product, float[3,1024] back) {
        q = QuantizeLinear(x, scale, x_zero)
        product = MatMulInteger(q, w, x_zero, w_zero)
        back = DequantizeLinear(q, scale, x_zero)
    }"""
    q = i64(np.clip(np.rint(f64(x) * 4) + 3, 0, 255))
    return _build(
        17,
        text,
        [({"x": x}, [q, (q - 3) @ (i64(w) - 9), (q - 3) / 4])],
        scale=f32(0.25),
        x_zero=np.uint8(3),
        w=w,
        w_zero=np.uint8(9),
    )


@_case
def lstm_bidirectional_lengths():
    """Bidirectional LSTM with sequence_lens: the reverse pass starts at each row's own end; padding gives zeros."""
    rng, runs = np.random.default_rng(15), []
    w, r, b = _normal(rng, 2, 20, 4) / 2, _normal(rng, 2, 20, 5) / 2, _normal(rng, 2, 40) / 2
    text = """g (float[6,3,4] x, int32[3] lens) => (float[6,2,3,5] y, float[2,3,5] h, float[2,3,5] c) {
        y, h, c = LSTM<direction="bidirectional", hidden_size=5>(x, w, r, b, lens)
    }"""
    for lens in ([6, 1, 4], [2, 5, 3]):
        x, y, h, c = _normal(rng, 6, 3, 4), np.zeros((6, 2, 3, 5)), np.zeros((2, 3, 5)), np.zeros((2, 3, 5))
        for d, n in np.ndindex(2, 3):
            for t in range(lens[n])[:: -1 if d else 1]:
                i, o, f, g = np.split(w[d] @ f64(x[t, n]) + r[d] @ h[d, n] + b[d, :20] + b[d, 20:], 4)
                c[d, n] = _sigmoid(f) * c[d, n] + _sigmoid(i) * np.tanh(g)
                h[d, n] = y[t, d, n] = _sigmoid(o) * np.tanh(c[d, n])
        runs.append(({"x": x, "lens": np.array(lens, np.int32)}, [y, h, c]))
    return _build(17, text, runs, w=w, r=r, b=b)


@_case
def if_outer_scope():
    """Nested If reads an outer input, intermediate and initializer; the branch and its shape change per run."""
    rng, runs = np.random.default_rng(16), []
    w = _normal(rng, 4, 3)
    text = """g (float[2,4] x, bool project, bool add) => (float[2,N] y) {
        hidden = Tanh(x)
        y = If(project) <
            then_branch = projected () => (float[2,3] p) { p = MatMul(hidden, w) },
            else_branch = kept () => (float[2,4] k) {
                k = If(add) <
                    then_branch = summed () => (float[2,4] s) { s = Add(hidden, x) },
                    else_branch = passed () => (float[2,4] i) { i = Identity(hidden) }
                >
            }
        >
    }"""
    for project, add in [(True, False), (False, True), (False, False), (True, True)]:
        x = _normal(rng, 2, 4)
        hidden = np.tanh(f64(x))
        runs.append(({"x": x, "project": project, "add": add}, [hidden @ w if project else hidden + x * add]))
    return _build(17, text, runs, w=w)


@_case
def outputs_alias_inputs():
    """Outputs that are an input, an initializer, or a view of a value used again must survive later runs."""
    rng, runs = np.random.default_rng(17), []
    w = _normal(rng, 2, 6)
    text = """g (float[2,6] x) => (float[2,6] x, float[2,6] w, float[2,6] total, float[12] view,
                                   float[2,6] twin, float[2,6] rectified) {
        total = Add(w, x)
        view = Reshape(total, flat)
        twin = Identity(total)
        rectified = Relu(total)
    }"""
    for _ in range(3):
        x = _normal(rng, 2, 6)
        total = f64(w) + x
        runs.append(({"x": x}, [x, w, total, total.ravel(), total, np.maximum(total, 0)]))
    return _build(17, text, runs, w=w, flat=i64([-1]))


@pytest.mark.parametrize("name", CASES)
def test_reported(name, device):
    model, runs = CASES[name]()
    session = session_of(model, device)
    assert_close([session.run(None, feeds) for feeds, _ in runs], [expected for _, expected in runs])
