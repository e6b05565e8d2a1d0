"""The kernels, and their operands, for attention."""

from ggml_py.backends.vulkan import thin_attention
from ggml_py.backends.vulkan.attention import attend
from ggml_py.backends.vulkan.lowering import GpuLowering
from ggml_py.backends.vulkan.masks import Causal, Mask
from ggml_py.backends.vulkan.passes import flash_blocks
from ggml_py.compiler.views import View, new_view
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.sizes import ceil_div, product


def attention(on: GpuLowering, node: Node) -> None:
    keys = node.inputs[1].shape[-2]
    _attend(on, node, on.view(node.inputs[3]).broadcast((*node.shape[:-1], keys)) if node.inputs[3:] else None)


def causal_attention(on: GpuLowering, node: Node) -> None:
    shifts = on.view(node.inputs[3]).broadcast((*node.shape[:-2], 1, 1)) if node.inputs[3:] else None
    _attend(on, node, Causal(node.attrs["offset"], min(node.attrs["window"], 1 << 29), shifts))


def _attend(on: GpuLowering, node: Node, mask: Mask) -> None:
    blocks, batch = flash_blocks(node, on.arithmetic_of(node), on.limits), node.shape[:-2]
    q, k, v = (each.broadcast((*batch, each.shape[-2], int(each.shape[-1]))) for each in map(on.view, node.inputs[:3]))
    if not blocks:
        return _attend_thinly(on, node, q, k, v, mask)
    on.launch(
        attend,
        on.epilogue(),
        product(batch) * ceil_div(node.shape[-2], blocks.queries),
        *(blocks, q, k, v, mask, node.attrs["scale"], node.attrs.get("zero_nan", True)),
        may_overflow=True,
        matrices=True,
        what=f"attention {blocks.arithmetic}",
    )


def _attend_thinly(on: GpuLowering, node: Node, q: View, k: View, v: View, mask: Mask) -> None:
    tiling, zero_nan = thin_attention.choose_tiling(on.limits, q, k, v, mask), node.attrs.get("zero_nan", False)
    epilogue = on.epilogue()
    parts = new_view(FLOAT32, (tiling.parts, *node.shape[:-1], v.shape[-1] + thin_attention.STATISTICS))
    on.launch(
        thin_attention.attend_thinly,
        parts if tiling.parts > 1 else epilogue,
        thin_attention.groups_for(tiling, q),
        *(tiling, q, k, v, mask, node.attrs["scale"], zero_nan),
        what="thin attention",
    )
    if tiling.parts > 1:
        on.pointwise(epilogue, thin_attention.merge_parts, parts, mask, zero_nan, lane_axes=())


RULES = (attention, causal_attention)
