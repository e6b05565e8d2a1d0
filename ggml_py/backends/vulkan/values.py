"""A kernel's values and their types. Operators on a `Value` append instructions to its module."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from ggml_py.backends.vulkan.opcodes import Constant, Glsl


class Type(NamedTuple):
    kind: str  # "bool", "int", "uint" or "float"
    bits: int = 32
    lanes: int = 1
    matrix: tuple[int, int, int] | None = None  # rows, columns, and use: 0 for A, 1 for B, 2 for sums

    def times(self, lanes: int) -> Type:
        return self._replace(lanes=lanes)


BOOL, F32, F16 = Type("bool"), Type("float"), Type("float", 16)
I32, U32, I64, U64 = Type("int"), Type("uint"), Type("int", 64), Type("uint", 64)


class Emitter(Protocol):
    """What values need of the shader that they are part of."""

    glsl: int
    has_float16: bool
    workgroup: Value

    def emit(self, name: str, type_: Type, *operands: Any) -> Value: ...
    def declare(self, section: str, name: str, *operands: Any) -> None: ...
    def require(self, *capabilities: str, extension: str = "") -> None: ...
    def constant(self, number: Any, type_: Type) -> Value: ...
    def value(self, number: Any, type_: Type = ...) -> Value: ...
    def vector(self, parts: Sequence[Value]) -> Value: ...
    def local(self, type_: Type) -> int: ...
    def loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Value]: ...


def _operator(
    names: str,
    *,
    swap: bool = False,
    compares: bool = False,
    neutral: int | None = None,
) -> Callable[[Value, Any], Value]:
    """`names` are the instructions for floats, signed and unsigned integers, and booleans."""
    opcodes = dict(zip(("float", "int", "uint", "bool"), names.split()))

    def method(self: Value, other: Any) -> Value:
        if type(other) is int and other == neutral:
            return self
        operands = (self, self.like(other))
        return self.module.emit(
            opcodes[self.type.kind], BOOL if compares else self.type, *operands[:: -1 if swap else 1]
        )

    return method


class Value:
    __slots__ = ("id", "module", "type")

    def __init__(self, module: Emitter, id_: int, type_: Type) -> None:
        self.module, self.id, self.type = module, id_, type_

    __add__ = __radd__ = _operator("FAdd IAdd IAdd LogicalOr", neutral=0)
    __mul__ = __rmul__ = _operator("FMul IMul IMul LogicalAnd", neutral=1)
    __sub__, __rsub__ = _operator("FSub ISub ISub", neutral=0), _operator("FSub ISub ISub", swap=True)
    __truediv__, __rtruediv__ = _operator("FDiv SDiv UDiv"), _operator("FDiv SDiv UDiv", swap=True)
    __and__ = __rand__ = _operator("- BitwiseAnd BitwiseAnd LogicalAnd")
    __or__ = __ror__ = _operator("- BitwiseOr BitwiseOr LogicalOr", neutral=0)
    __xor__ = _operator("- BitwiseXor BitwiseXor LogicalNotEqual")
    __lshift__ = _operator("- ShiftLeftLogical ShiftLeftLogical", neutral=0)
    __rshift__ = _operator("- ShiftRightArithmetic ShiftRightLogical", neutral=0)
    __lt__, __gt__ = (_operator("FOrdLessThan SLessThan ULessThan", swap=swap, compares=True) for swap in (False, True))
    __le__, __ge__ = (
        _operator("FOrdLessThanEqual SLessThanEqual ULessThanEqual", swap=swap, compares=True) for swap in (False, True)
    )
    equals = _operator("FOrdEqual IEqual IEqual LogicalEqual", compares=True)
    differs = _operator("FUnordNotEqual INotEqual INotEqual LogicalNotEqual", compares=True)

    def __floordiv__(self, other: Any) -> Value:
        """This and `%` are for indices, which are never negative: unsigned division is the quicker."""
        if type(other) is int and other & other - 1 == 0:
            return self >> other.bit_length() - 1
        return (self.bits_as(U32) / (other.bits_as(U32) if type(other) is Value else other)).bits_as(self.type)

    def __mod__(self, other: Any) -> Value:
        return self & other - 1 if type(other) is int and other & other - 1 == 0 else self - self // other * other

    def __neg__(self) -> Value:
        return self.module.emit("FNegate" if self.type.kind == "float" else "SNegate", self.type, self)

    def __invert__(self) -> Value:
        return self.module.emit("LogicalNot" if self.type == BOOL else "Not", self.type, self)

    def __abs__(self) -> Value:
        return self if self.type.kind in ("uint", "bool") else self.call("FAbs" if self.type == F32 else "SAbs")

    def __getitem__(self, lane: int) -> Value:
        return self.module.emit("CompositeExtract", self.type.times(1), self, lane)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while the kernel is written")

    def like(self, other: Any) -> Value:
        return other if isinstance(other, Value) else self.module.constant(other, self.type)

    def parts(self) -> list[Value]:
        return [self] if self.type.lanes == 1 else [self[lane] for lane in range(self.type.lanes)]

    def call(self, function: str, *others: Any, result: Type | None = None) -> Value:
        """A function of GLSL.std.450."""
        return self.module.emit(
            "ExtInst", result or self.type, self.module.glsl, Glsl[function], self, *map(self.like, others)
        )

    def at_most(self, other: Any) -> Value:
        """The minimum; which one, if either is NaN, is left open."""
        return self.call({"float": "FMin", "int": "SMin", "uint": "UMin"}[self.type.kind], other)

    def at_least(self, other: Any) -> Value:
        return self.call({"float": "FMax", "int": "SMax", "uint": "UMax"}[self.type.kind], other)

    def select(self, if_true: Any, if_false: Any, type_: Type = F32) -> Value:
        type_ = next((each.type for each in (if_true, if_false) if isinstance(each, Value)), type_)
        return self.module.emit(
            "Select", type_, self, *(self.module.value(each, type_) for each in (if_true, if_false))
        )

    def bits_as(self, type_: Type) -> Value:
        return self if type_ == self.type else self.module.emit("Bitcast", type_, self)

    def to(self, type_: Type) -> Value:
        source = self.type
        if source == type_:
            return self
        if BOOL in (source, type_):
            return self.differs(0) if type_ == BOOL else self.select(1, 0, type_)
        if source.kind == "float":
            name = {"float": "FConvert", "int": "ConvertFToS", "uint": "ConvertFToU"}[type_.kind]
        elif type_.kind == "float":
            name = "ConvertSToF" if source.kind == "int" else "ConvertUToF"
        elif source.bits == type_.bits:
            name = "Bitcast"
        elif source.kind == "int":
            name = "SConvert"
        else:
            return self.module.emit("UConvert", type_._replace(kind="uint"), self).bits_as(type_)
        return self.module.emit(name, type_, self)

    def exactly(self) -> Value:
        """Keep the compiler from fusing or reordering the operation that gave this value."""
        self.module.declare("decorations", "Decorate", self.id, Constant["NoContraction"])
        return self

    def opaque(self) -> Value:
        """The same word, by a route that the compiler cannot follow: drivers drop a rounding that is undone at once."""
        return self ^ self.module.workgroup[2]  # the grid is one layer deep

    def shuffle_xor(self, mask: int) -> Value:
        module = self.module
        module.require("GroupNonUniform", "GroupNonUniformShuffle")
        return module.emit(
            "GroupNonUniformShuffleXor",
            self.type,
            module.constant(Constant["SubgroupScope"], U32),
            self,
            module.constant(mask, U32),
        )

    def across(self, threads: int, combine: Callable[[Value, Value], Value]) -> Value:
        """Combined over this many neighbouring threads of a subgroup, a power of two."""
        value = self
        for bit in range(threads.bit_length() - 1):
            value = combine(value, value.shuffle_xor(1 << bit))
        return value


def dot(a: Sequence[Value], b: Sequence[Value], onto: Value | None = None) -> Value:
    """Of floats, as far as the shorter goes."""
    for x, y in zip(a, b):
        onto = x * y if onto is None else x.call("Fma", y, onto)
    assert onto is not None
    return onto


def dot_bytes(a: Sequence[Value], b: Sequence[Value]) -> Value:
    """Of words that each hold four signed bytes."""
    module = a[0].module
    module.require("DotProduct", "DotProductInput4x8BitPacked", extension="SPV_KHR_integer_dot_product")
    first, *others = (module.emit("SDot", I32, x, y, Constant["PackedBytes"]) for x, y in zip(a, b))
    return sum(others, first)
