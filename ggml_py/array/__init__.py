"""numpy-shaped symbolic arrays, named after the Array API standard. Use them inside `gg.jit`."""

# ruff: noqa: F401, I001
# fmt: off
from numpy import (
    bool, e, float16, float32, float64, inf, int8, int16, int32, int64, nan, newaxis, pi, uint8, uint16, uint32, uint64,
)

from ggml_py.array.base import Array, ArrayLike, asarray, matmul, result_type
from ggml_py.array.creation import (
    arange, eye, full, full_like, linspace, on_host, ones, ones_like, tril, triu, zeros, zeros_like,
)
from ggml_py.array.elements import (
    abs, acos, acosh, add, asin, asinh, astype, atan, atan2, atanh, bitcast, bitwise_and, bitwise_invert,
    bitwise_left_shift, bitwise_or, bitwise_right_shift, bitwise_xor, ceil, clip, cos, cosh, divide, equal, erf, exp,
    expm1, floor, floor_divide, fmod, gelu, greater, greater_equal, isfinite, isinf, isnan, less, less_equal, log,
    log10, log1p, log2, logaddexp, logical_and, logical_not, logical_or, logical_xor, maximum, minimum, multiply,
    negative, not_equal, positive, pow, reciprocal, remainder, round, sigmoid, sign, silu, sin, sinh, sqrt, square,
    subtract, tan, tanh, trunc, truncating_divide, where,
)
from ggml_py.array.indexing import check_index, put_along_axis, put_nd, take, take_along_axis, take_nd
from ggml_py.array.linear import tensordot, vecdot
from ggml_py.array.loops import scan
from ggml_py.array.networks import attention, conv, conv_transpose, log_softmax, normalize, pool, softmax
from ggml_py.array.shaping import (
    broadcast_arrays, broadcast_shapes, broadcast_to, concat, expand_dims, flatten, flip, matrix_transpose, moveaxis,
    pad, permute_dims, repeat, reshape, roll, slice_axis, split, squeeze, stack, tile, unstack,
)
from ggml_py.array.statistics import (
    all, any, argmax, argmin, argsort, count_nonzero, cumulative_sum, max, mean, min, prod, sort, std, sum, var,
)
