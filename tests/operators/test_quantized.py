"""Quantising and integer products: rounding, ties, saturation and exactness."""

import ml_dtypes
import numpy as np
import pytest
from node_trials import assert_close, f32, model_of, one_node, oracle, run, session_of, trials
from onnx import helper

import ggml_py as gg

MICROSOFT = {"domain": "com.microsoft", "opset": 1}
BYTES = (np.uint8, np.int8)
WHOLE = (*BYTES, np.uint16, np.int16, ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2)


def levels(t, dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return t.between(int(limits.min), int(limits.max), *shape, dtype=dtype)


def weights(t, dtype, *shape):
    """Of 7 bits if signed: on CPUs without VNNI, ONNX Runtime saturates sums of two products at 16 bits."""
    return levels(t, dtype, *shape) // 2 if dtype is np.int8 else levels(t, dtype, *shape)


def scales(t, *shape):
    return f32(t.random.uniform(0.01, 0.05, shape))


def granularity(t, shape):
    """The shape of a scale, the attributes that go with it, and a function that spreads it over `shape`."""
    axis, block = t.axis(len(shape)), t.int(1, 3)
    blocks = [-(-size // block) if at == axis % len(shape) else size for at, size in enumerate(shape)]
    return t.pick(
        ((), {}, lambda each: each),
        ((shape[axis],), {"axis": axis}, lambda each: each.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))),
        (blocks, {"axis": axis, "block_size": block}, lambda each: each.take(np.arange(shape[axis]) // block, axis)),
    )


def check_levels(t, op, inputs, attributes):
    """For operators that ONNX Runtime computes in another order: a few results may be one level off."""
    model, feeds = one_node(op, *inputs, **MICROSOFT)
    model.graph.node[0].attribute.extend(helper.make_attribute(*each) for each in attributes.items())
    (actual,), (expected,) = session_of(model, t.device).run(None, feeds), oracle(model).run(None, feeds)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    gaps = abs(actual.astype(int) - expected)
    assert gaps.max() <= 1 and gaps.sum() <= 1 + gaps.size / 50, f"{op} {attributes}"


@trials(24)
def test_quantize_rounds_ties_to_even_and_saturates(t):
    """Many inputs are halfway between levels, or as near to it as float32 comes."""
    dtype, shape = t.pick(*BYTES, *WHOLE), [t.int(2, 7) for _ in range(t.int(1, 4))]
    size, attributes, spread = granularity(t, shape)
    scale, zero, limits = scales(t, *size), levels(t, dtype, *size), ml_dtypes.iinfo(dtype)
    x = f32(t.between(-(2**limits.bits), 2**limits.bits, *shape) * t.pick(0.5, 1.5)) * spread(scale)
    x = np.where(t.random.random(shape) < 0.1, f32(t.random.choice([np.inf, -np.inf, 3e30, -3e30], shape)), x)
    expected = np.clip(np.rint(x / spread(scale)) + spread(zero.astype(int)), int(limits.min), int(limits.max))
    t.check("QuantizeLinear", x, scale, zero, expected=[expected.astype(int).astype(dtype)], opset=25, **attributes)


@trials(15)
def test_dequantize(t):
    dtype, shape = t.pick(*WHOLE, np.int32), [t.int(2, 7) for _ in range(t.int(1, 4))]
    size, attributes, spread = granularity(t, shape)
    x, scale = levels(t, dtype, *shape), scales(t, *size).astype(t.pick(np.float32, np.float32, ml_dtypes.bfloat16))
    zero = None if dtype is np.int32 else t.maybe(levels(t, dtype, *size))
    expected = (x.astype(int) - (0 if zero is None else spread(zero.astype(int)))) * spread(scale.astype(float))
    t.check("DequantizeLinear", x, scale, zero, expected=[expected.astype(scale.dtype)], opset=25, **attributes)


@trials(24)
def test_every_opset_agrees_with_onnx_runtime(t):
    settings = t.pick(MICROSOFT, *({"opset": opset} for opset in (10, 13, 19, 21, 23)))
    size = () if settings["opset"] == 10 else t.pick((), (1,), (3,))
    scale, zero = scales(t, *size), t.maybe(levels(t, t.pick(*BYTES), *size))
    x = t.floats(2, 3, 40, special=True) * 3
    t.check("DequantizeLinear", levels(t, np.uint8 if zero is None else zero.dtype, 2, 3, 4), scale, zero, **settings)
    if settings["opset"] >= 19 and t.int(0, 1):
        x, scale = np.nan_to_num(x, posinf=9, neginf=-9).astype(np.float16), scale.astype(np.float16)
    t.check("QuantizeLinear", x, scale, zero, **settings)


def test_precision_sets_the_type_of_the_division(device):
    x, scale = f32([2049, 2051]), f32(1)
    half = helper.np_dtype_to_tensor_dtype(np.dtype(np.float16))
    assert_close(run(device, "QuantizeLinear", x, scale, np.int16(0), opset=23, precision=half), np.int16([2048, 2052]))


@trials(12)
def test_dynamic_quantize(t):
    x = t.floats(*t.shape(0, 4), 9) * t.pick(1e-6, 1, 1e6)
    t.check("DynamicQuantizeLinear", t.pick(x, x, abs(x), -abs(x), x * 0, np.rint(x * 50) / 2), outputs=3)


@trials(15)
def test_matmul_integer_is_exact(t):
    rows, depth, columns, batch = t.int(1, 5), t.pick(1, 7, 33, 2500), t.int(1, 5), t.shape(0, 2)
    a, b = levels(t, t.pick(*BYTES), *batch, rows, depth), levels(t, t.pick(*BYTES), *t.pick([], batch), depth, columns)
    a_zero = levels(t, a.dtype, *t.pick((), (1,), (rows,), (*batch, rows, 1)))
    b_zero = levels(t, b.dtype, *t.pick((), (columns,), (*b.shape[:-2], 1, columns)))
    expected = (a.astype(int) - (a_zero[:, None] if a_zero.ndim == 1 else a_zero)) @ (b.astype(int) - b_zero)
    t.check("MatMulInteger", a, b, a_zero, b_zero, expected=[expected.astype(np.int32)])


def test_sums_are_exact_past_2_to_the_24(device):
    x, w = np.full((1, 1001, 1, 1), 255, np.uint8), np.full((1, 1001, 1, 1), 127, np.int8)
    expected = 1001 * 255 * 255
    assert float(np.float32(expected)) != expected
    assert run(device, "ConvInteger", x, w, None, np.int8(-128)).item() == expected
    assert run(device, "MatMulInteger", x.reshape(1, -1), w.reshape(-1, 1), None, np.int8(-128)).item() == expected


def convolution(t, dtype):
    """An input, weights and attributes."""
    rank, group = t.int(1, 3), t.pick(1, 1, 2)
    x = levels(t, dtype, t.int(1, 2), group * (channels := t.int(1, 3)), *t.ints(rank, 5, 7))
    w = weights(t, t.pick(dtype, np.int8), group * t.int(1, 3), channels, *t.ints(rank, 1, 3))
    return (
        x,
        w,
        {
            "group": group,
            "strides": t.ints(rank, 1, 2),
            "dilations": t.ints(rank, 1, 2),
            "pads": t.ints(2 * rank, 0, 2),
        },
    )


@trials(12)
def test_conv_integer_pads_with_the_zero_point(t):
    x, w, attributes = convolution(t, np.uint8)
    x_zero, w_zero = levels(t, x.dtype), levels(t, w.dtype, *t.pick((), w.shape[:1]))
    centred = f32(x) - x_zero, f32(w) - w_zero.reshape(-1, *[1] * (w.ndim - 1))
    model, feeds = one_node("Conv", *centred, **attributes)
    expected = oracle(model).run(None, feeds)[0].astype(np.int32)
    t.check("ConvInteger", x, w, x_zero, w_zero, expected=[expected], **attributes)


@trials(12)
def test_qlinear_conv(t):
    x, w, attributes = convolution(t, t.pick(*BYTES))
    if t.int(0, 3) == 0:
        x, attributes = np.moveaxis(x, 1, -1).copy(), attributes | MICROSOFT | {"channels_last": 1}
    w_scale, bias = scales(t, *t.pick((), w.shape[:1])), t.maybe(t.between(-9999, 9999, len(w), dtype=np.int32))
    inputs = x, scales(t), levels(t, x.dtype), w, w_scale, np.full(w_scale.shape, t.pick(0, 3), w.dtype)
    t.check("QLinearConv", *inputs, scales(t) * 8, levels(t, x.dtype), bias, **attributes)


def factors(t, *batch):
    """Two operands of a product, each with its scale and zero point."""
    (rows, depth, columns), dtype = t.ints(3, 2, 20), t.pick(*BYTES)
    b, size = weights(t, t.pick(dtype, np.int8), depth, columns), t.pick((), (columns,))
    return (
        levels(t, dtype, *batch, rows, depth),
        scales(t),
        levels(t, dtype),
        b,
        scales(t, *size),
        weights(t, b.dtype.type, *size),
    )


@trials(12)
def test_qlinear_matmul(t):
    inputs = factors(t, *t.shape(0, 2))
    t.check("QLinearMatMul", *inputs, scales(t) * 8, levels(t, inputs[0].dtype), opset=t.pick(10, 21))


@trials(12)
def test_quantized_gemm(t):
    a, a_scale, a_zero, b, b_scale, b_zero = factors(t)
    c = t.maybe(t.between(-9999, 9999, *t.pick((), (len(a), 1), b.shape[1:]), dtype=np.int32))
    output, transposed = t.pick((), (scales(t) * 8, levels(t, a.dtype))), t.ints(2, 0, 1)
    a, b = (x.T.copy() if turned else x for x, turned in zip((a, b), transposed))
    attributes = {"alpha": t.pick(1.0, 0.7), "transA": transposed[0], "transB": transposed[1]}
    t.check("QGemm", a, a_scale, a_zero, b, b_scale, b_zero, c, *output, **attributes, **MICROSOFT)


@trials(12)
def test_products_with_float_results(t):
    a, a_scale, a_zero, b, b_scale, b_zero = factors(t, *t.shape(0, 2))
    bias = t.maybe(t.floats(b.shape[1]))
    t.check("MatMulIntegerToFloat", a, b, a_scale, b_scale, a_zero, t.maybe(b_zero), bias, **MICROSOFT)
    t.check("DynamicQuantizeMatMul", t.floats(*a.shape), b, b_scale, t.maybe(b_zero), bias, **MICROSOFT)


@trials(30)
def test_qlinear_family(t):
    dtype = t.pick(*BYTES)

    def operand(*shape):
        return levels(t, dtype, *shape), scales(t), levels(t, dtype)

    x, y, last = operand(2, 5, 6, 7), operand()[1:], t.int(0, 1)
    probabilities = f32(1 / 256), dtype(np.iinfo(dtype).min)
    pool = {"kernel_shape": [3, 2], "pads": t.ints(4, 0, 1), "strides": [2, 1], "count_include_pad": t.int(0, 1)}
    op, inputs, attributes = t.pick(
        ("QLinearAdd", [*x, *operand(*t.broadcasts_to([2, 5, 6, 7])), *y], {}),
        ("QLinearMul", [*x, *operand(*t.broadcasts_to([2, 5, 6, 7])), *y], {}),
        ("QLinearSigmoid", [*x, *probabilities], {}),
        ("QLinearLeakyRelu", [*x, *y], {"alpha": 0.3}),
        ("QLinearSoftmax", [*x, *probabilities], {"axis": t.pick(1, 2, -1), "opset": t.pick(12, 13)}),
        ("QLinearConcat", [*y, *x, *operand(2, 3, 6, 7)], {"axis": t.pick(1, -3)}),
        ("QLinearWhere", [t.between(0, 1, 6, 1, dtype=bool), *x, *operand(7), *y], {}),
        ("QLinearGlobalAveragePool", [*x, *y], {"channels_last": last}),
        ("QLinearAveragePool", [*x, *y], pool | {"channels_last": last}),
    )
    check_levels(t, op, inputs, attributes)


@trials(6)
def test_quantized_attention(t):
    w, size, past = weights(t, t.pick(*BYTES), 7, 24), t.pick((), (24,)), t.maybe(t.floats(2, 2, 2, 3, 4))
    inputs = levels(t, np.uint8, 2, 5, 7), w, t.floats(24), scales(t) / 4, scales(t, *size) / 4
    optional = t.maybe(np.int32([5, 4])), levels(t, np.uint8), weights(t, w.dtype.type, *size), past
    attributes = {"num_heads": 2, "unidirectional": t.int(0, 1), "outputs": 1 if past is None else 2}
    t.check("QAttention", *inputs, *optional, **attributes, **MICROSOFT)


@trials(3)
def test_quantized_embed_layer_normalization(t):
    ids, dtype = [t.between(0, most, 2, 5, dtype=np.int32) for most in (9, 1)], t.pick(*BYTES)
    tables = [levels(t, dtype, *shape) for shape in ((10, 8), (7, 8), (2, 8), (8,), (8,))]
    inputs = *ids, *tables, np.int32([[1] * 5, [1, 1, 0, 0, 0]]), *scales(t, 5), *levels(t, dtype, 5)
    model, feeds = one_node("QEmbedLayerNormalization", *inputs, outputs=2, **MICROSOFT)
    assert_close(session_of(model, t.device).run(None, feeds), oracle(model).run(None, feeds))


def test_qlinear_reduce_mean(device):
    inputs = np.uint8([[10, 20, 33], [0, 255, 0]]), f32(0.5), np.uint8(10), f32(0.25), np.uint8(3)
    assert_close(run(device, "QLinearReduceMean", *inputs, axes=[1], keepdims=0, **MICROSOFT), np.uint8([25, 153]))


@trials(12)
def test_dynamic_quantize_lstm(t):
    direction, (steps, batch, width, hidden) = t.pick("forward", "reverse", "bidirectional"), t.ints(4, 2, 5)
    both, dtype = 1 + (direction == "bidirectional"), t.pick(*BYTES)
    size = t.pick((both,), (both, 4 * hidden))
    w, r = weights(t, dtype, both, width, 4 * hidden), weights(t, dtype, both, hidden, 4 * hidden)
    optional = [
        t.maybe(t.floats(both, 8 * hidden)),
        None,
        *(t.maybe(t.floats(both, batch, hidden)) for _ in "hc"),
        None,
    ]
    zero = np.full(size, 128 if dtype is np.uint8 else 0, dtype)
    inputs = t.floats(steps, batch, width), w, r, *optional, scales(t, *size) / 4, zero, scales(t, *size) / 4, zero
    t.check("DynamicQuantizeLSTM", *inputs, outputs=3, direction=direction, hidden_size=hidden, terms=1, **MICROSOFT)


@trials(12)
def test_matmul_n_bits(t):
    bits, block, columns, depth = t.pick(2, 4, 4, 8), t.pick(16, 32), t.int(1, 9), t.pick(16, 40, 96)
    blocks, dtype = -(-depth // block), t.pick(np.float32, np.float32, np.float16)
    packed, scale = levels(t, np.uint8, columns, blocks, block * bits // 8), scales(t, columns, blocks).astype(dtype)
    zero = t.maybe(levels(t, np.uint8, columns, -(-blocks * bits // 8)))
    order = None
    if bits == 4:
        zero = t.pick(zero, zero, (scales(t, columns, blocks) * 200).astype(dtype))
    if bits == 4 and (zero is None or zero.dtype == dtype):  # with packed ones, g_idx upsets ONNX Runtime's answer
        order = t.maybe(t.between(0, blocks - 1, depth, dtype=np.int32))
    a, bias = t.floats(*t.shape(1, 3), depth).astype(dtype), t.maybe(t.floats(columns).astype(dtype))
    inputs, fed = (a, packed, t.pick(scale, scale.ravel()), zero, order, bias), t.pick(1, 4)
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": block, **MICROSOFT}
    model, feeds = one_node("MatMulNBits", *inputs, fed=lambda position: position < fed, **attributes)
    assert_close(session_of(model, t.device).run(None, feeds), oracle(model).run(None, feeds))


@trials(12)
def test_matmul_bnb4(t):
    block, columns, depth, turned = t.pick(16, 64, 256), t.pick(1, 6, 72), t.pick(7, 24, 128), t.pick(0, 1, 1)
    packed, peaks = levels(t, np.uint8, -(-columns * depth // 2)), scales(t, -(-columns * depth // block))
    inputs, fed = (t.floats(*t.shape(1, 3), depth if turned else columns), packed, peaks), t.pick(1, 1, 3)
    attributes = {"K": depth, "N": columns, "block_size": block, "quant_type": t.int(0, 1), **MICROSOFT}
    model, feeds = one_node("MatMulBnb4", *inputs, fed=lambda position: position < fed, **attributes)
    if turned:
        expected = oracle(model).run(None, feeds)
    else:
        (matrix,) = oracle(model).run(
            None, feeds | {"x0": np.eye(depth, dtype=np.float32)[(None,) * (inputs[0].ndim - 2)]}
        )
        expected = [inputs[0] @ matrix.reshape(depth, columns).T]
        model.graph.node[0].attribute.append(helper.make_attribute("transB", 0))
    assert_close(session_of(model, t.device).run(None, feeds), expected)


@trials(20)
def test_constant_matrices_in_blocks_are_multiplied_and_looked_up(t):
    dtype, block = t.pick(*BYTES, *WHOLE[4:]), t.pick(3, 16, 32, 512)
    axis, real = t.int(0, 1), t.pick(np.float32, np.float16)
    depth, columns = t.pick(96, 135), t.pick(8, 200)
    x, scale = levels(t, dtype, columns, depth), scales(t, columns, -(-depth // block)).astype(real)
    zero = t.maybe(levels(t, dtype, *scale.shape))
    spread = lambda each: each.astype(float).repeat(block, 1)[:, :depth]  # noqa: E731
    w = (x.astype(float) - (0 if zero is None else spread(zero))) * spread(scale)
    given = {name: each if axis else each.T for name, each in zip("xsz", (x, scale, zero)) if each is not None}
    nodes = [
        helper.make_node("DequantizeLinear", list(given), ["w"], axis=axis, block_size=block),
        helper.make_node("Transpose", ["w"], ["turned"]),
        helper.make_node("MatMul", ["a", "turned" if axis else "w"], ["y"]),
        helper.make_node("Gather", ["w" if axis else "turned", "ids"], ["rows"]),
    ]
    feeds = {"a": t.floats(t.pick(1, 3, 40), depth).astype(real), "ids": t.between(-columns, columns - 1, 2, 3)}
    results = session_of(model_of(nodes, feeds, ["y", "rows"], given, 25), t.device).run(None, feeds)
    assert_close(results, [(feeds["a"] @ w.T).astype(real), w[feeds["ids"]].astype(real)])


@trials(25)
def test_gather_block_quantized(t):
    dtype, shape = (
        t.pick(np.uint8, ml_dtypes.int4, ml_dtypes.uint4),
        [t.pick(5, 35, 700), *t.shape(0, 1), t.pick(16, 48)],
    )
    bits, axis, blocked = (t.pick(2, 4, 8), 0, -1) if dtype is np.uint8 else (4, t.axis(len(shape)), t.axis(len(shape)))
    axis, blocked = t.pick((axis, blocked), (0, -1))
    fields, blocks = 8 // bits if dtype is np.uint8 else 1, list(shape)
    blocks[blocked] = -(-shape[blocked] // 16)
    table, zero = (levels(t, dtype, *size[:-1], -(-size[-1] // fields)) for size in (shape, blocks))
    indices = t.between(-shape[axis] - 1, shape[axis], *t.shape(0, 2))
    attributes = {"bits": bits, "block_size": 16, "gather_axis": axis, "quantize_axis": blocked, **MICROSOFT}
    inputs = table, indices, scales(t, *blocks), t.maybe(zero)
    model, feeds = one_node("GatherBlockQuantized", *inputs, fed=lambda position: position == 1, **attributes)
    assert_close(session_of(model, t.device).run(None, feeds), oracle(model).run(None, feeds))


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("QuantizeLinear", [f32([[1, 2]]), f32([1, 2, 3])], {}, r"shape \[3\] does not fit axis 1"),
        ("QuantizeLinear", [f32([[1, 2, 3]]), f32([[1]])], {"block_size": 2}, "does not fit blocks of 2"),
        ("QuantizeLinear", [f32([1]), f32(1), np.int8(0)], {"output_dtype": 2}, "output_dtype is uint8"),
        ("DequantizeLinear", [np.uint8([1]), f32(1), np.int8(0)], {}, "zero point of int8"),
    ],
)
def test_parameters_that_do_not_fit_are_errors(op, inputs, attributes, message):
    with pytest.raises(gg.Error, match=message):
        run("cpu", op, *inputs, **attributes)
