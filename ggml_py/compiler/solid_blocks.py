"""The blocks of an operand that a quantised matrix gives full weight to, as opposed to those that it prunes."""

from weakref import WeakKeyDictionary

import numpy as np

from ggml_py.core.weight_memory import let_go_of_pages
from ggml_py.ir.node import Node, apply
from ggml_py.ir.sizes import same
from ggml_py.ir.values import constant_value

BLOCK = 32  # elements of an operand that share a scale
_SAMPLED_ROWS = 64  # decoding them all would take longer than the rest of planning
_FAINT = 2.0**-4  # of the mean weight
_found: WeakKeyDictionary[Node, tuple[np.ndarray, bool]] = WeakKeyDictionary()


def block_starts(width: int) -> list[int]:
    """Rows of float16 may have any width. Their last block then overlaps the one before."""
    return [*range(0, width - BLOCK, BLOCK), max(width - BLOCK, 0)]


def _some_rows(data: Node, picked: np.ndarray) -> np.ndarray:
    """Bytes that are derived from matrices with as many rows are so row by row."""
    if data.op == "host" and all(source.ndim == 2 and same(source.shape[0], data.shape[0]) for source in data.inputs):
        return apply(data, [_some_rows_of(constant_value(source), picked) for source in data.inputs], data.attrs)
    return _some_rows_of(constant_value(data), picked)


def _some_rows_of(source: np.ndarray, picked: np.ndarray) -> np.ndarray:
    rows = source[picked]
    let_go_of_pages(source)
    return rows


def sampled_sizes(matrix: Node) -> np.ndarray:
    """The absolute weights of some outputs."""
    count, width = map(int, matrix.shape)
    picked = np.random.default_rng(0).choice(count, min(count, _SAMPLED_ROWS), replace=False)
    operands = [_some_rows(each, picked) for each in matrix.inputs]
    with np.errstate(all="ignore"):
        return np.abs(apply(matrix, operands, matrix.attrs | {"shape": (len(picked), width)}))


def _pruning(matrix: Node) -> tuple[np.ndarray, bool]:
    if matrix not in _found:
        sizes, width = sampled_sizes(matrix), int(matrix.shape[1])
        with np.errstate(all="ignore"):
            sizes = sizes[sizes.any(1)]
            sizes /= sizes.mean(1, keepdims=True)
        elements = np.add.outer(block_starts(width), range(min(width, BLOCK)))
        by_output = (sizes[:, elements].mean(2) >= _FAINT).all(0)
        by_element = (sizes.sum(0)[elements] > _FAINT * len(sizes)).all(1)
        _found[matrix] = by_output & by_element, not (sizes >= _FAINT).any(0).all()
    return _found[matrix]


def solid_blocks(matrix: Node) -> np.ndarray:
    """For each block, that no output's weights for it are faint, nor all the weights for one of its elements."""
    return _pruning(matrix)[0]


def ignores_an_element(matrix: Node) -> bool:
    """Whether there is one for which every output's weight is faint."""
    return _pruning(matrix)[1]
