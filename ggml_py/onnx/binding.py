"""`IOBinding`: saying ahead of a run where its inputs are and where its outputs go."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ggml_py.errors import InvalidArgument, InvalidState, InvalidType
from ggml_py.onnx.ortvalue import OrtValue, checked_shape, element_dtype, is_device
from ggml_py.onnx.sharing import shared_buffers
from ggml_py.onnx.values import owned, to_numpy
from ggml_py.runtime.runtime import Runtime


class _Named(Protocol):
    name: str


class BindableSession(Protocol):
    """What a binding needs of an `InferenceSession`."""

    _runtime: Runtime

    @property
    def _inputs(self) -> Sequence[_Named]: ...

    @property
    def _overridable(self) -> Sequence[_Named]: ...

    @property
    def _outputs(self) -> Sequence[_Named]: ...


class IOBinding:
    """As ONNX Runtime's. An output bound to the device stays there, and can be bound as the next run's input."""

    def __init__(self, session: BindableSession) -> None:
        self.inputs: dict[str, Any] = {}
        self._runtime = session._runtime
        self._input_names = {each.name for each in (*session._inputs, *session._overridable)}
        self._output_names = {each.name for each in session._outputs}
        self._targets: dict[str, OrtValue | str] = {}  # a buffer, or the type of device to allocate on
        self._allocated: dict[str, OrtValue] = {}  # the latest value of each that has no buffer
        self._outputs: list[OrtValue] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        self.inputs[_known(name, self._input_names, "input")] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, _checked(ortvalue))
        if ortvalue.for_device and self._runtime.device.is_gpu and isinstance(ortvalue.content, np.ndarray):
            ortvalue.content = self._runtime.to_device(ortvalue.content)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: list[int],
        buffer_ptr: int,
    ) -> None:
        """Host memory at a raw address, which the caller keeps alive."""
        self.bind_cpu_input(name, _at_address(device_type, element_type, shape, buffer_ptr))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: list[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Without an address, each run allocates the output anew."""
        is_device(device_type)
        self._targets[_known(name, self._output_names, "output")] = (
            device_type if buffer_ptr is None else OrtValue(_at_address(device_type, element_type, shape, buffer_ptr))
        )
        self._allocated.pop(name, None)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._targets[_known(name, self._output_names, "output")] = _checked(ortvalue)
        self._allocated.pop(name, None)

    def get_outputs(self) -> list[OrtValue]:
        """Of the last run, in the order in which they were bound."""
        return list(self._latest())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [owned(to_numpy(each.content)) for each in self._latest()]

    def clear_binding_inputs(self) -> None:
        self.inputs = {}

    def clear_binding_outputs(self) -> None:
        self._targets, self._allocated, self._outputs = {}, {}, None

    def synchronize_inputs(self) -> None:
        """Nothing to wait for: every transfer has ended when its call returns."""

    synchronize_outputs = synchronize_inputs

    def wanted(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The bound outputs, and those of them that go to the host."""
        if not self._targets:
            raise InvalidState("no output is bound; call bind_output first")
        return tuple(self._targets), tuple(
            [
                name
                for name, target in self._targets.items()
                if not (target.for_device if isinstance(target, OrtValue) else is_device(target))
            ]
        )

    def shared(self) -> tuple[tuple[str, str], ...]:
        """Each output that a run may write over an input, and that input."""
        return shared_buffers(self.inputs, self._targets)

    def deliver(self, results: list[Any]) -> None:
        outputs = []
        for (name, target), result in zip(self._targets.items(), results, strict=True):
            if isinstance(target, OrtValue):
                target.assign(result, f"output {name!r}")
                outputs.append(target)
            else:
                self._allocated[name] = self._value_for(name, result, target)
                outputs.append(self._allocated[name])
        self._outputs = outputs

    def _value_for(self, name: str, result: Any, device_type: str) -> OrtValue:
        return OrtValue(result, device_type)

    def _latest(self) -> list[OrtValue]:
        if self._outputs is None:
            raise InvalidState("there are no outputs before run_with_iobinding")
        return self._outputs


def _known(name: str, names: set[str], role: str) -> str:
    if name not in names:
        raise InvalidArgument(f"there is no {role} named {name!r}. The model has {sorted(names)}")
    return name


def _checked(value: OrtValue) -> OrtValue:
    if not isinstance(value, OrtValue):
        raise InvalidType(f"expected an OrtValue, not {type(value).__name__}")
    return value


def _at_address(device_type: str, element_type: Any, shape: Any, address: int) -> np.ndarray:
    dtype, sizes = element_dtype(element_type), checked_shape(shape)
    if is_device(device_type) or dtype.hasobject:
        raise InvalidArgument("only numbers in host memory can be bound by address; bind an OrtValue")
    if not (length := math.prod(sizes) * dtype.itemsize):
        return np.empty(sizes, dtype)
    if not isinstance(address, int) or address <= 0:
        raise InvalidArgument(f"{address!r} is no address")
    return np.frombuffer(memoryview((ctypes.c_char * length).from_address(address)), dtype).reshape(sizes)
