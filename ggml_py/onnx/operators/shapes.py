"""Operators that read a tensor's shape, or give its elements another."""

from collections.abc import Sequence
from typing import Literal

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.ir.ops import require
from ggml_py.ir.sizes import product
from ggml_py.onnx.operators.common import ints, require_lists, require_shape, sizes
from ggml_py.onnx.registry import Flag, operator


@operator("Shape")
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return xp.asarray(list(x.shape[start:end]), dtype=xp.int64)


@operator("Size")
def size_of(x: Array) -> Array:
    return xp.asarray(x.size, dtype=xp.int64)


@operator("Reshape")
def reshape(x: Array, shape: Array, *, allowzero: Flag = 0) -> Array:
    require_lists(shape=shape)
    wanted = sizes(shape)
    require(bool(allowzero) or 0 not in wanted[x.ndim :], f"a 0 in {wanted} copies an axis that {list(x.shape)} lacks")
    return xp.reshape(x, [x.shape[axis] if not allowzero and size == 0 else size for axis, size in enumerate(wanted)])


@operator("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    require(-x.ndim <= axis <= x.ndim, f"axis {axis} is out of range for rank {x.ndim}")
    return xp.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@operator("Squeeze")
def squeeze_1(x: Array, *, axes: Sequence[int] | None = None) -> Array:
    return xp.squeeze(x, axes or None)


@operator("Squeeze", since=13)
def squeeze(x: Array, axes: Array | None = None) -> Array:
    require_lists(axes=axes)
    return squeeze_1(x, axes=ints(axes))


@operator("Unsqueeze")
def unsqueeze_1(x: Array, *, axes: Sequence[int]) -> Array:
    return xp.expand_dims(x, axes)


@operator("Unsqueeze", since=13)
def unsqueeze(x: Array, axes: Array) -> Array:
    require_lists(axes=axes)
    return xp.expand_dims(x, ints(axes) or [])


@operator("Transpose")
def transpose(x: Array, *, perm: Sequence[int] | None = None) -> Array:
    return x.T if perm is None else xp.permute_dims(x, perm)


@operator("Expand", since=8)
def expand(x: Array, shape: Array) -> Array:
    return xp.broadcast_to(x, xp.broadcast_shapes(x.shape, sizes(shape)))


@operator("Tile")
def tile(x: Array, repeats: Array) -> Array:
    require(repeats.shape == (x.ndim,), f"repeats of shape {list(repeats.shape)} do not fit rank {x.ndim}")
    return xp.tile(x, sizes(repeats))


@operator("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    require_shape("the input", x, (None,) * 4)
    require(blocksize > 0, f"blocksize must be positive, not {blocksize}")
    batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    split, order = {
        "DCR": ((blocksize, blocksize, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, blocksize, blocksize), (0, 1, 4, 2, 5, 3)),
    }[mode]
    blocks = xp.permute_dims(xp.reshape(x, (batch, *split, height, width)), order)
    return xp.reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Array:
    require_shape("the input", x, (None,) * 4)
    require(blocksize > 0, f"blocksize must be positive, not {blocksize}")
    batch, channels, height, width = x.shape
    blocks = xp.reshape(x, (batch, channels, height // blocksize, blocksize, width // blocksize, blocksize))
    return xp.flatten(xp.permute_dims(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)), 1, 4)
