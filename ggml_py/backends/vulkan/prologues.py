"""Groups that get no kernel of their own, since their readers compute them as they load."""

from collections.abc import Sequence

from ggml_py.backends.vulkan.stored_weights import is_matvec
from ggml_py.compiler.fusion import Group, Operation
from ggml_py.ir.node import Node
from ggml_py.ir.ops import FLOAT32
from ggml_py.ir.reference import is_float
from ggml_py.ir.sizes import Dim, Shape, divides, hint, product, same

_LARGEST_NORM = 1 << 13  # elements in several rows: every workgroup computes them all
_CHEAP = ("add", "subtract", "multiply", "maximum", "minimum")
_MOST_CHEAP = 4
_SMALL_WORK = 1 << 21  # multiply-adds
_MOST_FILTERS = 320  # each tile of them computes the operand again
_FEWEST_FILTERS, _DEEP = 4, 256  # a convolution has tiles if it has so many filters in a group, or terms in a sum


def nodes_of(group: Group[Operation]) -> list[Node]:
    """In its epilogue."""
    return [node for operation in group.epilogue for node in operation.nodes]


def _is_cheap(group: Group[Operation]) -> bool:
    steps = nodes_of(group)
    are_plain = all(each.op in _CHEAP and each.dtype == FLOAT32 for each in steps)
    return not group.root and len(steps) <= _MOST_CHEAP and are_plain


def is_one_pixel(conv: Node) -> bool:
    """As in a gate for each channel. With few images, each result is a reduction."""
    is_pixel = all(same(size, 1) for each in conv.inputs for size in each.shape[2:])
    return (
        _is_unpadded(conv)
        and is_pixel
        and conv.attrs["groups"] == 1
        and hint(conv.size * conv.inputs[0].shape[1]) <= _SMALL_WORK
    )


def is_tiled_conv(node: Node) -> bool:
    if is_one_pixel(node):
        return False
    w, groups = node.inputs[1], node.attrs["groups"]
    terms: Dim = w.size // w.shape[0]
    return w.shape[0] // groups >= _FEWEST_FILTERS or (groups == 1 and divides(8, w.shape[1]) and terms >= _DEEP)


def is_norm_for_matvecs(group: Group[Operation], readers: Sequence[Node]) -> bool:
    """With its weights."""
    node = group.last
    if not (group.root and group.root.op == "normalize" and all(each.is_constant for each in group.loads)):
        return False
    if not (all(is_float(each.dtype) for each in nodes_of(group)) and all(map(is_matvec, readers))):
        return False
    return same(node.size, node.shape[-1]) or node.size <= _LARGEST_NORM


def is_scaling_for_conv(group: Group[Operation], readers: Sequence[Node]) -> bool:
    """As a batch norm with its ReLU, or a gate for each channel, before a 1 × 1 convolution."""
    node = group.last
    if not _is_cheap(group) or len(readers) != 1 or (conv := readers[0]).op != "conv" or conv.inputs[1] is node:
        return False
    w = conv.inputs[1]
    is_pointwise = same(w.size, w.shape[0] * w.shape[1]) and _is_unpadded(conv) and conv.attrs["groups"] == 1
    if not (is_pointwise and divides(8, w.shape[1]) and hint(w.shape[0]) <= _MOST_FILTERS and is_tiled_conv(conv)):
        return False
    images = [each for each in group.loads if not all(same(size, 1) for size in each.shape[2 - node.ndim :])]
    return len(images) == 1 and same(images[0].size, node.size)


def bias_axes(shape: Shape, attention: Node) -> tuple[int, int] | None:
    """If these are the scores' axes, some of them divided: where the queries' begin, and where the keys' do."""
    counts, starts = (attention.inputs[1].shape[-2], attention.shape[-2]), [len(shape)]
    for count in counts:
        firsts = (at for at in reversed(range(starts[-1])) if same(product(shape[at : starts[-1]]), count))
        if (first := next(firsts, None)) is None:
            return None
        starts.append(first)
    return (starts[2], starts[1]) if same(product(shape[: starts[2]]), product(attention.shape[:-2])) else None


def is_bias_for(group: Group[Operation], attention: Node) -> bool:
    """A mask with an entry for every score, which a few steps make of smaller arrays."""
    return _is_cheap(group) and bias_axes(group.last.shape, attention) is not None


def _is_unpadded(conv: Node) -> bool:
    return all(same(pad, 0) for pair in conv.attrs["pads"] for pad in pair)
