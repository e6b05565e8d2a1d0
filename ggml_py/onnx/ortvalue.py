"""`OrtValue`: a value that may stay on the device between runs."""

from __future__ import annotations

from typing import Any

import numpy as np

from ggml_py.backends.memory import DeviceArray
from ggml_py.errors import InvalidArgument, InvalidType, Unsupported
from ggml_py.onnx.dtypes import to_dtype, type_number
from ggml_py.onnx.value_types import SequenceType, TensorType
from ggml_py.onnx.values import is_tensor


class OrtValue:
    """As ONNX Runtime's. Any device type other than "cpu" means the device of the session that uses the value.

    One that is made for the device goes there when it is first bound to a session.
    """

    def __init__(self, content: Any, device_type: str = "cpu") -> None:
        self.for_device = type(content) is DeviceArray or is_device(device_type)
        has_address = not self.for_device and isinstance(content, np.ndarray)
        self.content: Any = np.asarray(content, order="C") if has_address else content

    @staticmethod
    def ortvalue_from_numpy(
        numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """On the CPU it shares the array's memory, unless that is not in C order: then it holds a copy."""
        if not isinstance(numpy_obj, np.ndarray) or not type_number(numpy_obj.dtype):
            kind = numpy_obj.dtype if isinstance(numpy_obj, np.ndarray) else type(numpy_obj).__name__
            raise InvalidType(f"an OrtValue is made from a numpy array of one of ONNX's types, not {kind}")
        return OrtValue(numpy_obj.copy() if is_device(device_type) else numpy_obj, device_type)

    @staticmethod
    def ortvalue_from_shape_and_type(
        shape: list[int],
        element_type: Any,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        return OrtValue(np.zeros(checked_shape(shape), element_dtype(element_type)), device_type)

    @staticmethod
    def from_dlpack(data: Any, /) -> OrtValue:
        return OrtValue.ortvalue_from_numpy(np.from_dlpack(data))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return np.empty(0).__dlpack_device__()  # the host's: a value on the device is copied

    def numpy(self) -> np.ndarray:
        """The value's own array on the CPU, and a copy from the device."""
        return np.array(self._tensor(), order="C") if self.for_device else self._tensor()

    def update_inplace(self, np_arr: np.ndarray) -> None:
        self.assign(np.array(np_arr), "the new content")

    def assign(self, tensor: Any, what: str) -> None:
        """Take a new content of the same shape and type. On the device, it takes over `tensor`."""
        old = self._tensor()
        if not is_tensor(tensor) or (tensor.shape, tensor.dtype) != (old.shape, old.dtype):
            kind = f"{tensor.dtype}{list(tensor.shape)}" if is_tensor(tensor) else type(tensor).__name__
            raise InvalidArgument(f"{what} is {kind}, and its buffer {old.dtype}{list(old.shape)}")
        if self.for_device or tensor is old:
            self.content = tensor
        elif old.flags.writeable:
            old[...] = tensor
        else:
            raise InvalidArgument(f"the buffer for {what} is read-only")

    def shape(self) -> list[int]:
        return list(self._tensor().shape)

    def element_type(self) -> int:
        return type_number(self._tensor().dtype)

    def data_type(self) -> str:
        if self.is_tensor_sequence():
            return str(SequenceType(TensorType(self.content[0].dtype) if self.content else None))
        return str(TensorType(self._tensor().dtype))

    def tensor_size_in_bytes(self) -> int:
        return int(np.prod(self.shape())) * self._tensor().dtype.itemsize

    def data_ptr(self) -> int:
        if self.for_device:
            raise InvalidArgument("a value on the device has no address; bind it as an OrtValue")
        return int(self._tensor().ctypes.data)

    def device_name(self) -> str:
        return "gpu" if self.for_device else "cpu"

    def has_value(self) -> bool:
        return self.content is not None

    def is_tensor(self) -> bool:
        return is_tensor(self.content)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.content, list) and all(map(is_tensor, self.content))

    def is_sparse_tensor(self) -> bool:
        return False

    def _tensor(self) -> Any:
        if not self.is_tensor():
            raise InvalidType(f"this OrtValue holds no tensor but {type(self.content).__name__}")
        return self.content


def is_device(device_type: str) -> bool:
    if not isinstance(device_type, str):
        raise InvalidType(f'a device type is a name such as "cpu" or "gpu", not {device_type!r}')
    return device_type.lower() != "cpu"


def element_dtype(element_type: Any) -> np.dtype:
    """From a numpy type or ONNX's number for one."""
    try:
        return to_dtype(element_type if isinstance(element_type, int) else type_number(np.dtype(element_type)))
    except (Unsupported, TypeError) as error:
        raise InvalidType(f"{element_type!r} is none of ONNX's element types") from error


def checked_shape(shape: Any) -> tuple[int, ...]:
    if not hasattr(shape, "__len__") or not all(isinstance(size, (int, np.integer)) and size >= 0 for size in shape):
        raise InvalidArgument(f"a shape is a list of non-negative integers, not {shape!r}")
    return tuple(map(int, shape))
