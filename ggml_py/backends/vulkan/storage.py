"""Elements in memory and in registers. Memory is read as 32-bit words; smaller types compute in 32 bits."""

import functools

import numpy as np

from ggml_py.backends.vulkan.values import BOOL, F16, F32, I32, I64, U32, U64, Type, Value

FLOAT16, UINT8 = np.dtype(np.float16), np.dtype(np.uint8)
_HELD_AS = {
    BOOL: "bool",
    F32: "float32 float16 bfloat16",
    I32: "int8 int16 int32",
    U32: "uint8 uint16 uint32",
    I64: "int64",
    U64: "uint64",
}
_REGISTER_TYPES = {name: type_ for type_, names in _HELD_AS.items() for name in names.split()}


@functools.lru_cache(64)
def has_type(dtype: np.dtype) -> bool:
    return dtype.name in _REGISTER_TYPES and dtype.isnative


@functools.cache
def register_type(dtype: np.dtype) -> Type:
    return _REGISTER_TYPES[dtype.name]


def unpack(words: list[Value], dtype: np.dtype, count: int) -> list[Value]:
    type_, bits = register_type(dtype), 8 * dtype.itemsize
    if bits == 64:
        return [words[0].module.vector(words[at : at + 2]).bits_as(type_) for at in range(0, 2 * count, 2)]
    if dtype == FLOAT16:
        return [half for word in words for half in word.call("UnpackHalf2x16", result=F32.times(2)).parts()][:count]
    places = [(words[at * bits // 32], at * bits % 32) for at in range(count)]
    if dtype.name == "bfloat16":
        return [(word & 0xFFFF0000 if shift else word << 16).bits_as(F32) for word, shift in places]
    if type_ == BOOL:
        return [(word & 0xFF << shift).differs(0) for word, shift in places]
    return [(word << 32 - bits - shift).bits_as(type_) >> 32 - bits for word, shift in places]


def pack(values: list[Value], dtype: np.dtype) -> list[Value]:
    bits = 8 * dtype.itemsize
    if bits == 64:
        return [word for value in values for word in value.bits_as(U32.times(2)).parts()]
    module = values[0].module
    if dtype == FLOAT16 and module.has_float16:  # not PackHalf2x16, which may round toward zero, and does on AMD
        pairs = zip(values[::2], values[1::2] or values)
        return [module.vector(pair).to(F16.times(2)).bits_as(U32) for pair in pairs]
    fields = [_bits(value, dtype) for value in values]
    if bits == 32:
        return fields
    shifted = [(field & (1 << bits) - 1) << at * bits % 32 for at, field in enumerate(fields)]
    return [sum(shifted[at + 1 : at + 32 // bits], shifted[at]) for at in range(0, len(shifted), 32 // bits)]


def _bits(value: Value, dtype: np.dtype) -> Value:
    if dtype == FLOAT16:
        return _float16_bits(value)
    if dtype.name == "bfloat16":
        return value.differs(value).select(0x7FC0, _shifted_to_nearest(value.bits_as(U32), 16))
    return value.to(U32) if value.type == BOOL else value.bits_as(U32)


def _shifted_to_nearest(bits: Value, count: int) -> Value:
    """Ties go to even."""
    return (bits + ((1 << count - 1) - 1) + (bits >> count & 1)) >> count


def _float16_bits(value: Value) -> Value:
    bits, size = value.bits_as(U32), abs(value)
    rebiased = size.bits_as(U32) - (127 - 15 << 23)
    normal = _shifted_to_nearest(rebiased, 13).at_most(0x7C00)  # which is infinity
    subnormal = (size * 2**24).call("RoundEven").to(U32)
    return bits >> 16 & 0x8000 | value.differs(value).select(0x7E00, (size < 2**-14).select(subnormal, normal))


def as_stored(value: Value, dtype: np.dtype) -> Value:
    """The value as it would come back from memory: rounded, or wrapped around."""
    if dtype.itemsize >= 4 or value.type == BOOL:
        return value
    return unpack([word.opaque() for word in pack([value], dtype)], dtype, 1)[0]
