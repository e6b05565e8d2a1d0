"""ggml's element types as numpy sees them, and conversion to and from the quantised ones."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ggml_py.core.enums import Type
from ggml_py.errors import InvalidArgument, InvalidType
from ggml_py.raw import checked, ffi, lib

_DTYPE_NAMES = {
    Type.F32: "float32",
    Type.F16: "float16",
    Type.BF16: "bfloat16",
    Type.F64: "float64",
    Type.F8_E4M3: "float8_e4m3fn",
    Type.I8: "int8",
    Type.I16: "int16",
    Type.I32: "int32",
    Type.I64: "int64",
}
QUANTIZED_TYPES = frozenset(Type) - _DTYPE_NAMES.keys()

# ggml only ever writes these two, as the operands of its dot products, so it has no routine to read them.
ACTIVATION_BLOCKS = {
    Type.Q8_1: np.dtype([("scale", "f2"), ("sum", "f2"), ("steps", "i1", 32)]),
    Type.Q8_K: np.dtype([("scale", "f4"), ("steps", "i1", 256), ("sums", "i2", 16)]),
}


@cache
def dtype_of(kind: Type) -> np.dtype:
    """The dtype of a type that is not quantised."""
    if kind in (Type.BF16, Type.F8_E4M3):
        import ml_dtypes  # noqa: F401  (teaches numpy these names)
    return np.dtype(_DTYPE_NAMES[kind])


def type_of(dtype: np.dtype) -> Type:
    for kind, name in _DTYPE_NAMES.items():
        if dtype.name == name:
            return kind
    raise InvalidType(f"ggml has no type for {dtype}; it has {', '.join(_DTYPE_NAMES.values())}")


def as_type(kind: Any) -> Type:
    try:
        return Type(kind)
    except ValueError:
        raise InvalidType(f"{kind!r} is not a gg.Type") from None


def as_numbers(values: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InvalidArgument(f"the values do not form an array: {error}") from None
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise InvalidType(f"expected real numbers, not {array.dtype}")
    return array


def _blocks_per_row(kind: Type, shape: tuple[int, ...]) -> int:
    block = lib.ggml_blck_size(kind)
    if not shape or shape[-1] % block:
        raise InvalidArgument(f"{kind.name} needs rows that are a multiple of {block} long, but the shape is {shape}")
    return int(shape[-1] // block)


@dataclass(frozen=True, eq=False)
class Quantized:
    """Values in one of ggml's block formats."""

    type: Type
    data: np.ndarray
    """uint8, with the bytes of one row along the last axis, as the `gguf` package has them."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "type", as_type(self.type))
        if self.type not in QUANTIZED_TYPES:
            raise InvalidType(f"{self.type.name} is not a quantised type")
        if not isinstance(self.data, np.ndarray) or self.data.dtype != np.uint8 or not self.data.ndim:
            raise InvalidType("quantised data must be an array of uint8")
        if self.data.shape[-1] % lib.ggml_type_size(self.type):
            raise InvalidArgument(f"rows of {self.data.shape[-1]} bytes are not whole {self.type.name} blocks")

    @property
    def shape(self) -> tuple[int, ...]:
        blocks = self.data.shape[-1] // lib.ggml_type_size(self.type)
        return (*self.data.shape[:-1], blocks * lib.ggml_blck_size(self.type))

    def dequantize(self) -> np.ndarray:
        data = np.require(self.data, requirements="C")
        if self.type in ACTIVATION_BLOCKS:
            blocks = data.view(ACTIVATION_BLOCKS[self.type])
            return np.reshape(blocks["scale"][..., None].astype(np.float32) * blocks["steps"], self.shape)
        values = np.empty(self.shape, np.float32)
        lib.ggml_get_type_traits(self.type).to_float(ffi.from_buffer(data), _floats(values), values.size)
        return values


def _floats(array: np.ndarray) -> Any:
    return ffi.from_buffer("float[]", array)


def quantize(values: ArrayLike, type: Type, importance: ArrayLike | None = None) -> Quantized:
    """Quantise each row. `importance` weighs the error in each column; some types make use of it."""
    kind = as_type(type)
    if kind not in QUANTIZED_TYPES:
        raise InvalidType(f"{kind.name} is not a quantised type")
    rows = np.require(as_numbers(values), np.float32, "C")
    data = np.zeros((*rows.shape[:-1], _blocks_per_row(kind, rows.shape) * lib.ggml_type_size(kind)), np.uint8)
    if not np.isfinite(rows).all():
        raise InvalidArgument(f"{kind.name} cannot hold infinity or NaN")
    width = rows.shape[-1]
    if importance is None and lib.ggml_quantize_requires_imatrix(kind):
        importance = np.ones(width)
    weights = ffi.NULL if importance is None else _floats(_column_weights(importance, width))
    if kind in ACTIVATION_BLOCKS:
        lib.ggml_get_type_traits_cpu(kind).from_float(_floats(rows), ffi.from_buffer(data), rows.size)
    elif rows.size:
        checked.ggml_quantize_chunk(kind, _floats(rows), ffi.from_buffer(data), 0, rows.size // width, width, weights)
    return Quantized(kind, data)


def _column_weights(importance: ArrayLike, width: int) -> np.ndarray:
    weights = np.require(as_numbers(importance), np.float32, "C")
    if weights.shape != (width,) or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InvalidArgument(f"importance must be {width} finite weights, none negative")
    return weights
