"""Einsum, as diagonals, sums and batched matrix products."""

import re
from collections.abc import Collection
from typing import NamedTuple

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.ir.ops import require
from ggml_py.ir.sizes import product
from ggml_py.onnx.operators.common import rounds_once
from ggml_py.onnx.registry import operator

_TERM = r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*"


class _Term(NamedTuple):
    array: Array
    labels: list[str]

    def arranged(self, *groups: list[str]) -> Array:
        """With one axis for each group of labels."""
        sizes = dict(zip(self.labels, self.array.shape))
        ordered = xp.permute_dims(self.array, [self.labels.index(label) for group in groups for label in group])
        return xp.reshape(ordered, [product(sizes[label] for label in group) for group in groups])

    def summed(self, keep: Collection[str]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in keep]
        return _Term(xp.sum(self.array, axis=axes, dtype=self.array.dtype), [x for x in self.labels if x in keep])

    def diagonal(self) -> "_Term":
        """With each label once."""
        for second, label in enumerate(self.labels):
            if (first := self.labels.index(label)) != second:
                square = xp.moveaxis(self.array, (first, second), (-2, -1))
                require(square.shape[-1] == square.shape[-2], f"the axes labelled {label!r} differ in size")
                others = [each for axis, each in enumerate(self.labels) if axis not in (first, second)]
                return _Term(xp.flatten(square, -2)[..., :: square.shape[-1] + 1], [*others, label]).diagonal()
        return self


def _labels(term: str, spare: int) -> list[str]:
    """An ellipsis stands for `spare` axes, which are numbered from the last, as they broadcast."""
    before, dots, after = term.partition("...")
    return [*before, *(map(str, range(-spare, 0)) if dots else ()), *after]


def _contract(a: _Term, b: _Term, keep: set[str]) -> _Term:
    a, b = a.summed(keep | {*b.labels}), b.summed(keep | {*a.labels})
    sizes = dict(zip(a.labels, a.array.shape))
    for label, size in zip(b.labels, b.array.shape):
        (sizes[label],) = xp.broadcast_shapes([sizes.get(label, 1)], [size])
    a, b = (_Term(xp.broadcast_to(x.array, [sizes[label] for label in x.labels]), x.labels) for x in (a, b))
    batch = [label for label in a.labels if label in b.labels and label in keep]
    inner = [label for label in a.labels if label not in keep]
    rows, columns = ([label for label in x.labels if label not in batch + inner] for x in (a, b))
    left, right = a.arranged(*([x] for x in batch), rows, inner), b.arranged(*([x] for x in batch), inner, columns)
    labels = batch + rows + columns
    return _Term(xp.reshape(left @ right if inner else left * right, [sizes[label] for label in labels]), labels)


@operator("Einsum", since=12)
@rounds_once
def einsum(first: Array, *others: Array, equation: str) -> Array:
    operands, equation = (first, *others), equation.replace(" ", "")
    given, arrow, wanted = equation.partition("->")
    require(
        bool(re.fullmatch(f"{_TERM}(,{_TERM}){{{len(others)}}}(->{_TERM})?", equation)),
        f"{equation!r} is not an equation for {len(operands)} operand(s)",
    )
    spares = [x.ndim - len(text) + 3 if "..." in text else 0 for x, text in zip(operands, given.split(","))]
    terms = [_Term(x, _labels(text, spare)) for x, text, spare in zip(operands, given.split(","), spares)]
    shapes = " and ".join(str(list(x.shape)) for x in operands)
    require(all(len(labels) == x.ndim for x, labels in terms), f"{equation!r} does not fit the ranks of {shapes}")
    require(len({*spares} - {0}) <= 1, f"the ellipses stand for different numbers of axes in {shapes}")
    once = "".join(sorted(label for label in given if label.isalpha() and given.count(label) == 1))
    output = _labels(wanted if arrow else f"...{once}", max(spares))
    require(
        len({*output}) == len(output) and {*output} <= {label for term in terms for label in term.labels},
        f"the output of {equation!r} repeats a label, or has one that no operand has",
    )
    result, *pending = (term.diagonal() for term in terms)
    while pending:
        # The next operand is one that shares most, so that no needless outer product arises.
        nearest = max(range(len(pending)), key=lambda at: len({*pending[at].labels} & {*result.labels}))
        term = pending.pop(nearest)
        result = _contract(result, term, {*output, *(label for later in pending for label in later.labels)})
    return result.summed(output).arranged(*([label] for label in output))
