"""Writing SPIR-V from Python. Operators on a `Value` append instructions to its `Module`."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ggml_py.plan.gpu.opcodes import Capability, Constant, Glsl, Op, Storage


class Type(NamedTuple):
    kind: str  # "bool", "int", "uint" or "float"
    bits: int = 32
    lanes: int = 1
    matrix: tuple[int, int, int] | None = None  # rows, columns, and use: 0 for A, 1 for B, 2 for sums

    def times(self, lanes: int) -> Type:
        return self._replace(lanes=lanes)


BOOL, F32, F16 = Type("bool"), Type("float"), Type("float", 16)
I32, U32, I64, U64 = Type("int"), Type("uint"), Type("int", 64), Type("uint", 64)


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

    def __init__(self, module: Module, id_: int, type_: Type) -> None:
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
            name = "ConvertFToS" if type_.kind == "int" else "ConvertFToU"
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


class Variable:
    """A thread's own mutable value."""

    def __init__(self, initial: Value) -> None:
        self._module, self._type = initial.module, initial.type
        self._id = self._module.variable("Function", self._module.type_id(initial.type))
        self.set(initial)

    def get(self) -> Value:
        return self._module.emit("Load", self._type, self._id)

    def set(self, value: Value) -> None:
        self._module.declare("code", "Store", self._id, value)


class Shared:
    """An array that a workgroup shares."""

    def __init__(self, module: Module, type_: Type, length: int) -> None:
        self._module, self._type = module, type_
        array_type = module.intern("TypeArray", module.type_id(type_), module.constant(length, U32).id)
        self._id = module.variable("Workgroup", array_type)
        self._access = [Constant["NonPrivatePointer"]] if module.uses_matrices else []

    def _pointer(self, index: Any) -> tuple[int, Type]:
        """An index may be (element, lane)."""
        module, path = self._module, index if isinstance(index, tuple) else (index,)
        type_ = self._type.times(1) if len(path) > 1 else self._type
        pointer = module.result(
            "code",
            "AccessChain",
            module.pointer("Workgroup", module.type_id(type_)),
            self._id,
            *(module.value(each, I32) for each in path),
        )
        return pointer, type_

    def __getitem__(self, index: Any) -> Value:
        pointer, type_ = self._pointer(index)
        return self._module.emit("Load", type_, pointer, *self._access)

    def __setitem__(self, index: Any, value: Value) -> None:
        self._module.declare("code", "Store", self._pointer(index)[0], value, *self._access)

    def load_matrix(self, type_: Type, index: Any, pitch: int, *, by_columns: bool = False) -> Value:
        module = self._module
        return module.emit(
            "CooperativeMatrixLoadKHR",
            type_,
            self._pointer(index)[0],
            module.constant(by_columns, I32),
            module.constant(pitch, U32),
            *self._access,
        )

    def store_matrix(self, value: Value, index: Any, pitch: int, *, by_columns: bool = False) -> None:
        module = self._module
        module.declare(
            "code",
            "CooperativeMatrixStoreKHR",
            self._pointer(index)[0],
            value,
            module.constant(by_columns, I32),
            module.constant(pitch, U32),
            *self._access,
        )


class Module:
    """One compute shader."""

    _SECTIONS = ("capabilities", "extensions", "header", "decorations", "types", "start", "locals", "prologue", "code")

    def __init__(self, *, uses_matrices: bool = False) -> None:
        self.uses_matrices = uses_matrices
        self._sections: dict[str, list[int]] = {name: [] for name in self._SECTIONS}
        self._last_id = 0
        self._known: dict[Any, Any] = {}
        self._interface: list[int] = []
        self._required = {""}
        self.require("Shader", "Int64", "PhysicalStorageBufferAddresses", "SignedZeroInfNanPreserve")
        if uses_matrices:
            self.require("VulkanMemoryModel", "CooperativeMatrixKHR", extension="SPV_KHR_cooperative_matrix")
        self.glsl = self.new_id()
        self.declare("header", "ExtInstImport", self.glsl, *_text("GLSL.std.450"))
        self.declare(
            "header",
            "MemoryModel",
            Constant["PhysicalAddressing"],
            Constant["VulkanMemory" if uses_matrices else "Glsl450Memory"],
        )
        void = self.intern("TypeVoid")
        self._main = self.result("start", "Function", void, 0, self.intern("TypeFunction", void))
        self.declare("start", "Label", self.new_id())
        self.workgroup = self.built_in("WorkgroupId", U32.times(3))

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def declare(self, section: str, name: str, *operands: Any) -> None:
        self._sections[section] += [
            (len(operands) + 1) << 16 | Op[name],
            *[each.id if type(each) is Value else each for each in operands],
        ]

    def result(self, section: str, name: str, type_id: int, *operands: Any) -> int:
        id_ = self.new_id()
        self.declare(section, name, type_id, id_, *operands)
        return id_

    def emit(self, name: str, type_: Type, *operands: Any) -> Value:
        return Value(self, self.result("code", name, self.type_id(type_), *operands), type_)

    def require(self, *capabilities: str, extension: str = "") -> None:
        for name in capabilities:
            if name not in self._required:
                self.declare("capabilities", "Capability", Capability[name])
        if extension not in self._required:
            self.declare("extensions", "Extension", *_text(extension))
        self._required.update(capabilities, [extension])

    def intern(self, name: str, *operands: int) -> int:
        if (name, operands) not in self._known:
            self._known[name, operands] = self.new_id()
            self.declare("types", name, self._known[name, operands], *operands)
        return self._known[name, operands]

    def type_id(self, type_: Type) -> int:
        if type_ not in self._known:
            self._known[type_] = self._new_type(type_)
        return self._known[type_]

    def _new_type(self, type_: Type) -> int:
        if type_.matrix:
            sizes = (self.constant(each, U32).id for each in (Constant["SubgroupScope"], *type_.matrix))
            return self.intern("TypeCooperativeMatrixKHR", self.type_id(type_._replace(matrix=None)), *sizes)
        if type_.lanes > 1:
            return self.intern("TypeVector", self.type_id(type_.times(1)), type_.lanes)
        if type_.kind == "bool":
            return self.intern("TypeBool")
        if type_.bits < 32:
            self.require("Float16" if type_ == F16 else f"StorageBuffer{type_.bits}BitAccess")
        if type_.kind == "float":
            return self.intern("TypeFloat", type_.bits)
        return self.intern("TypeInt", type_.bits, type_.kind == "int")

    def pointer(self, storage: str, type_id: int) -> int:
        return self.intern("TypePointer", Storage[storage], type_id)

    def variable(self, storage: str, type_id: int) -> int:
        self.declare_variable(id_ := self.new_id(), storage, type_id)
        return id_

    def declare_variable(self, id_: int, storage: str, type_id: int) -> None:
        is_local = storage == "Function"
        self.declare(
            "locals" if is_local else "types", "Variable", self.pointer(storage, type_id), id_, Storage[storage]
        )
        self._interface += [] if is_local else [id_]

    def constant(self, number: Any, type_: Type) -> Value:
        if type_.matrix or type_.lanes > 1:
            name, words = "ConstantComposite", (self.constant(number, Type(*type_[:2])).id,) * type_.lanes
        elif type_ == BOOL:
            name, words = "ConstantTrue" if number else "ConstantFalse", ()
        elif type_ == F32:
            name, words = "Constant", struct.unpack("I", struct.pack("f", number))
        else:
            name, words = "Constant", tuple(int(number) >> shift & 0xFFFFFFFF for shift in range(0, type_.bits, 32))
        key = (name, type_, words)
        if key not in self._known:
            self._known[key] = Value(self, self.result("types", name, self.type_id(type_), *words), type_)
        return self._known[key]

    def value(self, number: Any, type_: Type = I32) -> Value:
        return number if isinstance(number, Value) else self.constant(number, type_)

    def vector(self, parts: Sequence[Value]) -> Value:
        return parts[0] if len(parts) == 1 else self.emit("CompositeConstruct", parts[0].type.times(len(parts)), *parts)

    def built_in(self, name: str, type_: Type) -> Value:
        id_ = self.variable("Input", self.type_id(type_))
        self.declare("decorations", "Decorate", id_, Constant["BuiltIn"], Constant[name])
        return self.emit("Load", type_, id_)

    def load(self, address: Value, type_: Type) -> Value:
        return self.emit("Load", type_, self._at(address, type_), Constant["Aligned"], type_.bits * type_.lanes // 8)

    def store(self, address: Value, value: Value) -> None:
        alignment = value.type.bits * value.type.lanes // 8
        self.declare("code", "Store", self._at(address, value.type), value, Constant["Aligned"], alignment)

    def _at(self, address: Value, type_: Type) -> int:
        return self.result("code", "ConvertUToPtr", self.pointer("PhysicalStorageBuffer", self.type_id(type_)), address)

    def barrier(self, scope: str = "WorkgroupScope") -> None:
        semantics = Constant["SharedAcquireRelease"] | (Constant["AvailableAndVisible"] if self.uses_matrices else 0)
        self.declare("code", "ControlBarrier", *(self.constant(n, U32) for n in (*[Constant[scope]] * 2, semantics)))

    @contextmanager
    def when(self, condition: Value | None) -> Iterator[None]:
        if condition is None:
            yield
            return
        body, end = self.new_id(), self.new_id()
        self.declare("code", "SelectionMerge", end, 0)
        self.declare("code", "BranchConditional", condition, body, end)
        self.declare("code", "Label", body)
        yield
        self._fall_into(end)

    def loop(self, start: Any, stop: Any, step: int = 1, *, unroll: bool | None = None) -> Iterator[Value]:
        """Use as `for index in module.loop(...)`: the body is written once, and must run to its end."""
        counter = Variable(self.value(start))
        header, body, again, end = (self.new_id() for _ in range(4))
        self._fall_into(header)
        index = counter.get()
        proceed = index < stop
        self.declare(
            "code", "LoopMerge", end, again, 0 if unroll is None else Constant["Unroll" if unroll else "DontUnroll"]
        )
        self.declare("code", "BranchConditional", proceed, body, end)
        self.declare("code", "Label", body)
        yield index
        self._fall_into(again)
        counter.set(index + step)
        self.declare("code", "Branch", header)
        self.declare("code", "Label", end)

    def _fall_into(self, label: int) -> None:
        self.declare("code", "Branch", label)
        self.declare("code", "Label", label)

    def assemble(self, threads: int) -> bytes:
        self.declare("header", "EntryPoint", Constant["GLCompute"], self._main, *_text("main"), *self._interface)
        self.declare("header", "ExecutionMode", self._main, Constant["LocalSize"], threads, 1, 1)
        self.declare("header", "ExecutionMode", self._main, Constant["SignedZeroInfNanPreserve"], 32)
        self.declare("code", "Return")
        self.declare("code", "FunctionEnd")
        words = array("I", [Constant["Magic"], Constant["Version"], 0, self._last_id + 1, 0])
        for section in self._sections.values():
            words.extend(section)
        return words.tobytes()


def _text(text: str) -> array[int]:
    return array("I", text.encode() + bytes(4 - len(text) % 4))
