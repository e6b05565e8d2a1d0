"""A tensor's description, and the way to its values."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from ggml_py.core import transfer
from ggml_py.core.context_base import ContextBase
from ggml_py.core.enums import Op, Type
from ggml_py.core.quantize import QUANTIZED_TYPES, Quantized, dtype_of
from ggml_py.errors import Error, InvalidArgument, InvalidState, InvalidType, Unsupported
from ggml_py.raw import checked, ffi, lib

_DLPACK_CPU = (1, 0)


def summary(handle: Any) -> str:
    """The type and `ne`, as in F32[8, 6]."""
    return f"{Type(handle.type).name}{list(transfer.shape_of(handle)[::-1])}"


def is_scheduled(handle: Any) -> bool:
    """Whether the memory belongs to a graph allocator or scheduler, which may take it back."""
    return bool(lib.ggml_backend_buffer_get_usage(handle.buffer) == lib.GGML_BACKEND_BUFFER_USAGE_COMPUTE)


class _Access:
    """Holds on to a tensor's memory, which another thread may be closing, and names the tensor in any error."""

    __slots__ = ("action", "owners", "tensor")

    def __init__(self, tensor: TensorBase, action: str) -> None:
        self.tensor, self.action = tensor, action

    def __enter__(self) -> list[object]:
        tensor, base = self.tensor, self.tensor.base
        self.owners = base.owner.memory.copy()
        if tensor.context.closed or base.context.closed:
            raise self._named(InvalidState("its context is closed"))
        if not base.handle.buffer and 0 not in tensor.ne:
            raise self._named(InvalidState("it has no memory; call Backend.alloc, or make it an output of the graph"))
        return self.owners

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if isinstance(error, Error):
            raise self._named(error) from None

    def _named(self, error: Error) -> Error:
        return type(error)(f"cannot {self.action} {self.tensor!r}: {error}")


class TensorBase:
    """All of a `Tensor` but its arithmetic, which needs the operators."""

    __slots__ = ("context", "handle", "owner")

    def __init__(self, owner: ContextBase, handle: Any) -> None:
        self.context: ContextBase = (owner.parent and owner.parent()) or owner
        self.owner = owner
        """What holds its description and memory: the context, or the child that `for_arithmetic` gave."""
        self.handle = handle

    @property
    def type(self) -> Type:
        return transfer.TYPES[self.handle.type]

    @property
    def op(self) -> Op:
        return Op(self.handle.op)

    @property
    def ne(self) -> tuple[int, ...]:
        """The four sizes, innermost first."""
        return tuple(ffi.unpack(self.handle.ne, 4))

    @property
    def nb(self) -> tuple[int, ...]:
        """The four strides in bytes, innermost first."""
        return tuple(self.handle.nb)

    @property
    def shape(self) -> tuple[int, ...]:
        """numpy's shape: `ne` reversed. ggml stores no rank, so leading axes of size 1 are left out."""
        return transfer.shape_of(self.handle)

    @property
    def dtype(self) -> np.dtype:
        """The dtype that `numpy()` returns."""
        return dtype_of(Type.F32 if self.handle.type in QUANTIZED_TYPES else self.type)

    @property
    def nbytes(self) -> int:
        return int(lib.ggml_nbytes(self.handle))

    @property
    def base(self) -> Self:
        """The tensor whose memory this one uses: itself, unless it is a view."""
        source = self.handle.view_src
        return type(self)(self.owner.owner_of(source), source) if source else self

    @property
    def is_allocated(self) -> bool:
        base = self.base
        return not base.context.closed and bool(base.handle.buffer or 0 in self.ne)

    @property
    def name(self) -> str:
        return str(ffi.string(self.handle.name).decode(errors="replace"))

    @name.setter
    def name(self, name: str) -> None:
        if not isinstance(name, str):
            raise InvalidType(f"a tensor's name is a string, not {name!r}")
        encoded = name.encode(errors="replace")
        if len(encoded) >= lib.GGML_MAX_NAME or b"\0" in encoded:
            raise InvalidArgument(f"a tensor's name has under {lib.GGML_MAX_NAME} bytes and no NUL, unlike {name!r}")
        lib.ggml_set_name(self.handle, encoded)

    def set_param(self) -> None:
        """Mark a leaf as trainable, which ggml's optimiser steps insist on."""
        checked.ggml_set_param(self.handle)

    def __repr__(self) -> str:
        return f"<Tensor {self.name!r} {summary(self.handle)}>" if self.name else f"<Tensor {summary(self.handle)}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorBase) and bool(self.handle == other.handle)

    def __hash__(self) -> int:
        return hash(self.handle)

    def set(self, values: transfer.Values) -> None:
        """Copy values in, converting or quantising them. One number fills the tensor."""
        with _Access(self, "set"):
            transfer.write(self.handle, transfer.encode(self.handle, values))

    def numpy(self, *, copy: bool = True, out: np.ndarray | None = None) -> np.ndarray:
        """The values, dequantised. With `copy=False`, a view of a CPU tensor, which keeps its memory alive."""
        with _Access(self, "read") as owners:
            if not copy and 0 not in self.ne:
                return self._shared(owners)
            if out is None:
                return transfer.decode(self.handle, transfer.read(self.handle))
            fits = isinstance(out, np.ndarray) and (out.shape, out.dtype) == (self.shape, self.dtype)
            if not fits or not out.flags.writeable:
                raise InvalidArgument(f"out must be a writable {self.dtype} array of shape {self.shape}")
            if self.type in QUANTIZED_TYPES:
                out[...] = self.numpy()
                return out
            return transfer.read(self.handle, out)

    def stored(self) -> np.ndarray | Quantized:
        """Like `numpy()`, but quantised values stay as they are."""
        with _Access(self, "read"):
            data = transfer.read(self.handle)
            return Quantized(self.type, data) if self.type in QUANTIZED_TYPES else data

    def _can_share(self) -> bool:
        base = self.base.handle
        plain = self.type not in QUANTIZED_TYPES and self.is_allocated and bool(base.buffer)
        return plain and lib.ggml_backend_buffer_is_host(base.buffer) and not is_scheduled(base)

    def _shared(self, owners: list[object]) -> np.ndarray:
        if not self._can_share():
            raise Unsupported("only unquantised tensors from a CPU Backend.alloc can be seen without a copy")
        start = ffi.cast("char *", self.base.handle.data) + self.handle.view_offs
        return transfer.strided(self.handle, ffi.buffer(ffi.gc(start, lambda _: owners), self.nbytes))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = self.numpy(copy=not self._can_share() if copy is None else copy)
        return np.asarray(values, dtype, copy=False if copy is False else None)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        return self.__array__(copy=copy).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU  # A GPU tensor is exported as a copy on the host.
