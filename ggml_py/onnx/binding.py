"""`IOBinding`: saying ahead of a run where its inputs are and where its outputs go."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ggml_py.errors import InvalidArgument, InvalidState, InvalidType
from ggml_py.onnx.feeds import BoundFeeds
from ggml_py.onnx.ortvalue import OrtValue, checked_shape, element_dtype, is_device
from ggml_py.onnx.sharing import SharedBuffers
from ggml_py.onnx.values import owned, to_numpy
from ggml_py.runtime.runtime import Runtime

_HOST, _DEVICE = "cpu", "gpu"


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
        self._inputs: dict[str, Any] = {}
        self._runtime = session._runtime
        self._input_names = {each.name for each in (*session._inputs, *session._overridable)}
        self._output_names = {each.name for each in session._outputs}
        self._targets: dict[str, OrtValue | str] = {}  # a buffer, or the type of device to allocate on
        self._allocated: dict[str, OrtValue] = {}  # the latest value of each that has no buffer
        self._outputs: list[OrtValue] | None = None
        # These follow from what is bound. They are kept from run to run, since a decoder binds dozens of values.
        self._wanted: tuple[tuple[str, ...], tuple[str, ...]] | None = None
        self._studied: tuple[BoundFeeds, SharedBuffers] | None = None

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise _unknown(name, self._input_names, "input")
        if self._studied and not self._can_replace(name, arr_on_cpu):
            self._studied = None
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, _checked(ortvalue))
        if isinstance(ortvalue.content, np.ndarray) and ortvalue.for_device and self._runtime.device.is_gpu:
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
        if buffer_ptr is not None:
            self._bind_target(name, OrtValue(_at_address(device_type, element_type, shape, buffer_ptr)))
        else:
            self._bind_target(name, _DEVICE if is_device(device_type) else _HOST)

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._bind_target(name, _checked(ortvalue))

    def get_outputs(self) -> list[OrtValue]:
        """Of the last run, in the order in which they were bound."""
        return list(self._latest())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [owned(to_numpy(each.content)) for each in self._latest()]

    def clear_binding_inputs(self) -> None:
        self._inputs, self._studied = {}, None

    def clear_binding_outputs(self) -> None:
        self._targets, self._allocated, self._outputs = {}, {}, None
        self._wanted = self._studied = None

    def synchronize_inputs(self) -> None:
        """Nothing to wait for: every transfer has ended when its call returns."""

    synchronize_outputs = synchronize_inputs

    def wanted(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The bound outputs, and those of them that go to the host."""
        if not self._targets:
            raise InvalidState("no output is bound; call bind_output first")
        if self._wanted is None:
            to_host = [name for name, target in self._targets.items() if not _is_for_device(target)]
            self._wanted = tuple(self._targets), tuple(to_host)
        return self._wanted

    def feeds(self) -> tuple[BoundFeeds, tuple[tuple[str, str], ...]]:
        """And each output that a run may write over an input, with that input."""
        if self._studied is None:
            self._studied = BoundFeeds(self._inputs), SharedBuffers(self._inputs, self._targets)
        feeds, shared = self._studied
        return feeds, shared.pairs()

    def deliver(self, results: list[Any]) -> None:
        outputs: list[Any] = list(self._targets.values())
        for position, (name, target, result) in enumerate(zip(self._targets, outputs, results, strict=True)):
            if type(target) is str:
                outputs[position] = self._allocated[name] = self._value_for(name, result, target)
            elif target.content is not result:
                target.assign(result, f"output {name!r}")
        self._outputs = outputs

    def _bind_target(self, name: str, target: OrtValue | str) -> None:
        if name not in self._output_names:
            raise _unknown(name, self._output_names, "output")
        if self._targets.get(name) is not target:
            self._wanted = self._studied = None
            self._targets[name] = target
        self._allocated.pop(name, None)

    def _can_replace(self, name: str, new: Any) -> bool:
        """Whether what is known of the other values holds with this one in the place of the input's last."""
        if name not in self._inputs:
            return False
        old = self._inputs[name]
        return old is new or (self._is_plain_feed(old) and self._is_plain_feed(new))

    def _is_plain_feed(self, feed: Any) -> bool:
        if type(feed) is OrtValue and not feed.for_device and feed not in self._targets.values():
            feed = feed.content
        return type(feed) is np.ndarray

    def _value_for(self, name: str, result: Any, device_type: str) -> OrtValue:
        return OrtValue(result, device_type)

    def _latest(self) -> list[OrtValue]:
        if self._outputs is None:
            raise InvalidState("there are no outputs before run_with_iobinding")
        return self._outputs


def _unknown(name: str, names: set[str], role: str) -> InvalidArgument:
    return InvalidArgument(f"there is no {role} named {name!r}. The model has {sorted(names)}")


def _is_for_device(target: OrtValue | str) -> bool:
    return target.for_device if isinstance(target, OrtValue) else target is _DEVICE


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
