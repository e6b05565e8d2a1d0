"""Recurrences."""

from collections.abc import Callable, Sequence
from typing import Any

from ggml_py.array.base import Array
from ggml_py.array.shaping import stack
from ggml_py.ir import ops, scans
from ggml_py.ir.sizes import Size

Arrays = tuple[Array, ...]
Step = Callable[..., tuple[Sequence[Array], Sequence[Array]]]
LONGEST_UNROLLED = 16


def scan(step: Step, carry: Sequence[Array], xs: Sequence[Array], *shared: Any) -> tuple[Arrays, Arrays]:
    """`carry, y = step(carry, x, *shared)` for each row `x` of the `xs`. Gives the last carry and the stacked `y`.

    The carry keeps its shapes and dtypes. A short scan of fixed length is unrolled; a GPU repeats any other by itself.
    """
    length = xs[0].shape[0]
    ops.require(all(x.shape[0] == length for x in xs), "the scanned arrays differ in length")
    if not isinstance(length, Size) and 0 < length <= LONGEST_UNROLLED:
        rows = []
        for at in range(length):
            carry, row = step(tuple(carry), tuple(x[at] for x in xs), *shared)
            rows.append(row)
        return tuple(carry), tuple(map(stack, zip(*rows)))
    return rolled_scan(step, carry, xs, *shared)


def rolled_scan(step: Step, carry: Sequence[Array], xs: Sequence[Array], *shared: Any) -> tuple[Arrays, Arrays]:
    """With one trace of the step, whatever the length."""
    state = tuple(Array(scans.placeholder(x.shape, x.dtype)) for x in carry)
    row = tuple(Array(scans.placeholder(x.shape[1:], x.dtype)) for x in xs)
    first, whole, *traced = ([x.node for x in each] for each in (carry, xs, state, row, *step(state, row, *shared)))
    results = tuple(map(Array, scans.results_of(scans.scan(first, whole, scans.Step(*traced)))))
    return results[: len(carry)], results[len(carry) :]
