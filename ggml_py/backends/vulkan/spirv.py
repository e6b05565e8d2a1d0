"""Writing a SPIR-V module from Python: its types, constants, memory and control flow."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from ggml_py.backends.vulkan.opcodes import Capability, Constant, Op, Storage
from ggml_py.backends.vulkan.values import BOOL, F16, F32, I32, U32, Type, Value


class Variable:
    """A thread's own mutable value."""

    def __init__(self, initial: Value) -> None:
        self._module, self._type = initial.module, initial.type
        self._id = self._module.local(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._module.emit("Load", self._type, self._id)

    def set(self, value: Value) -> None:
        self._module.declare("code", "Store", self._id, value)


def exchange(held: Sequence[Sequence[Variable]], new: Sequence[Sequence[Value]]) -> list[list[Value]]:
    """What a loop's last step loaded, for what its next one will need."""
    old = [[variable.get() for variable in each] for each in held]
    for variables, values in zip(held, new):
        for variable, value in zip(variables, values):
            variable.set(value)
    return old


class Shared:
    """An array that a workgroup shares."""

    def __init__(self, module: Module, type_: Type, length: int) -> None:
        self._module, self._type = module, type_
        array_type = module.intern("TypeArray", module.type_id(type_), module.constant(length, U32).id)
        self._id = module.variable("Workgroup", array_type)
        module.shared_bytes += length * type_.lanes * type_.bits // 8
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

    def raise_to(self, index: Any, value: Value) -> None:
        """An atomic maximum of integers."""
        scope, relaxed = (self._module.constant(number, U32) for number in (Constant["WorkgroupScope"], 0))
        self._module.emit("AtomicSMax", self._type, self._pointer(index)[0], scope, relaxed, value)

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

    def __init__(self, *, has_float16: bool, uses_matrices: bool) -> None:
        self.has_float16, self.uses_matrices = has_float16, uses_matrices
        self._sections: dict[str, list[int]] = {name: [] for name in self._SECTIONS}
        self._last_id = self.shared_bytes = 0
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

    def local(self, type_: Type) -> int:
        return self.variable("Function", self.type_id(type_))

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

    def loop(
        self,
        start: Any,
        stop: Any,
        step: int = 1,
        *,
        unroll: bool | None = None,
        while_: Callable[[], Value] | None = None,
    ) -> Iterator[Value]:
        """Use as `for index in module.loop(...)`: the body is written once, and must run to its end."""
        counter = Variable(self.value(start))
        header, body, again, end = (self.new_id() for _ in range(4))
        self._fall_into(header)
        index = counter.get()
        proceed = (index < stop) & while_() if while_ else index < stop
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
