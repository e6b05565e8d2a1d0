"""Branches and loops. A branch is traced in place; a loop runs its body once for each iteration."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.base import normalize_axis
from ggml_py.backends.memory import AnyArray
from ggml_py.errors import InvalidArgument, InvalidModel, OutOfRange
from ggml_py.onnx.graph import Graph, OnnxNode, new_value
from ggml_py.onnx.registry import operator
from ggml_py.onnx.site import Inline, Site
from ggml_py.onnx.value_types import TensorType
from ggml_py.onnx.values import is_tensor

JOINED_AT_ONCE = 16  # so that a few traces serve loops of any length


@operator("If")
def if_(condition: Array, *, then_branch: Graph, else_branch: Graph) -> Inline:
    return Inline(then_branch if _only(condition.value(), "condition") else else_branch)


@operator("Loop", eager=True)
def loop(
    trip_count: AnyArray | None, condition: AnyArray | None, *initial: Any, body: Graph, site: Site
) -> tuple[Any, ...]:
    count, state = len(initial), list(initial)
    require_loop_body(body, count)
    rows: list[list[Any]] = []
    counter_shape, condition_shape = shapes_of_counter_and_condition(body)
    going = np.full(condition_shape, condition is None or _only(condition, "condition"), bool)
    for index in itertools.count() if trip_count is None else range(_only(trip_count, "trip count")):
        # As in ONNX Runtime, the body can end even a loop that was given no condition.
        if not _only(going, "condition"):
            break
        going, *results = site.call(body, [np.full(counter_shape, index, np.int64), going, *state])
        state = results[:count]
        if results[count:]:
            rows.append(results[count:])
    if not rows and len(body.outputs) > 1 + count:
        return *state, *_no_rows(site, body, 1 + count, [np.zeros(counter_shape, np.int64), going, *state])
    return *state, *(_stack(site, column, 0) for column in zip(*rows))


@operator("Scan", since=9, eager=True)
def scan(
    *inputs: AnyArray,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    site: Site,
) -> tuple[Any, ...]:
    count = state_count(inputs, num_scan_inputs, body)
    state, scanned, gathered = list(inputs[:count]), inputs[count:], len(body.outputs) - count
    axes = [normalize_axis(axis, x.ndim) for x, axis in zip(scanned, for_each(scan_input_axes, num_scan_inputs))]
    lengths = {x.shape[axis] for x, axis in zip(scanned, axes)}
    if len(lengths) > 1:
        raise InvalidArgument(f"its scanned inputs differ in length: {sorted(lengths)}")
    length, backwards, rows = lengths.pop(), for_each(scan_input_directions, num_scan_inputs), []
    for index in range(length):
        elements = [
            _element(site, x, length - 1 - index if back else index, axis)
            for x, axis, back in zip(scanned, axes, backwards)
        ]
        results = site.call(body, [*state, *elements])
        state = results[:count]
        rows.append(results[count:])
    output_axes, backwards = for_each(scan_output_axes, gathered), for_each(scan_output_directions, gathered)
    if not rows:
        blanks = [np.ones(x.shape[:axis] + x.shape[axis + 1 :], x.dtype) for x, axis in zip(scanned, axes)]
        empties = _no_rows(site, body, count, [*state, *blanks])
        return *state, *(
            np.moveaxis(empty, 0, normalize_axis(axis, empty.ndim)) for empty, axis in zip(empties, output_axes)
        )
    return *state, *(
        _stack(site, column[::-1] if back else column, axis)
        for column, axis, back in zip(zip(*rows), output_axes, backwards)
    )


@operator("Scan", since=8, eager=True)
def scan_batches(
    lengths: AnyArray | None,
    *inputs: AnyArray,
    body: Graph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    site: Site,
) -> tuple[Any, ...]:
    """Everything has a batch axis first, and each batch may have a length of its own."""
    count = state_count(inputs, num_scan_inputs, body)
    if inputs[count].ndim < 2 or any(x.shape[:1] != inputs[count].shape[:1] for x in inputs):
        raise InvalidArgument(f"its inputs need one batch axis, and have the shapes {[list(x.shape) for x in inputs]}")
    batches, longest = inputs[count].shape[:2]
    lengths = np.full(batches, longest) if lengths is None else np.asarray(lengths)
    if lengths.shape != (batches,) or not batches or lengths.min() < 0 or lengths.max() > longest:
        raise InvalidArgument(f"it cannot scan {batches} sequences of {longest} to the lengths {lengths.tolist()}")
    rows = []
    for batch, length in enumerate(lengths.tolist()):
        parts = [_element(site, x, batch, 0) for x in inputs]
        parts[count:] = [_computed(site, _resized, x, np.array(length)) for x in parts[count:]]
        results = scan(*parts, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions, site=site)
        rows.append([*results[:count], *(_computed(site, _resized, x, np.array(longest)) for x in results[count:])])
    return tuple(_stack(site, column, 0) for column in zip(*rows))


@operator("SequenceMap", eager=True)
def sequence_map(sequence: list[Any], *others: Any, body: Graph, site: Site) -> tuple[list[Any], ...]:
    lengths = {len(each) for each in (sequence, *others) if isinstance(each, list)}
    if len(lengths) > 1:
        raise InvalidArgument(f"it needs sequences of one length, and has the lengths {sorted(lengths)}")
    rows = [
        site.call(body, [element, *(each[index] if isinstance(each, list) else each for each in others)])
        for index, element in enumerate(sequence)
    ]
    return tuple([row[column] for row in rows] for column in range(len(body.outputs)))


def _only(tensor: Any, what: str) -> Any:
    array = np.asarray(tensor)
    if array.size != 1 or array.dtype.kind not in "biu":
        raise InvalidArgument(f"its {what} must be one boolean or integer, and is {array.dtype}{list(array.shape)}")
    return array.item()


def require_loop_body(body: Graph, count: int) -> None:
    if len(body.inputs) != 2 + count or len(body.outputs) < 1 + count:
        raise InvalidModel(f"it carries {count} values, so its body must take {2 + count} and give {1 + count}")


def shapes_of_counter_and_condition(body: Graph) -> list[tuple[int, ...]]:
    """They are scalars, unless the body declares them with one axis."""
    declared = map(body.types.get, body.inputs[:2])
    return [(1,) * len(each.shape or ()) if isinstance(each, TensorType) else () for each in declared]


def state_count(inputs: Sequence[Any], scanned: int, body: Graph) -> int:
    if not 0 < scanned <= len(inputs) or len(body.outputs) < len(inputs) - scanned:
        raise InvalidModel(f"it cannot scan {scanned} of {len(inputs)} inputs into {len(body.outputs)} outputs")
    return len(inputs) - scanned


def for_each(given: Sequence[int], count: int) -> Sequence[int]:
    if given and len(given) != count:
        raise InvalidModel(f"it has {len(given)} axes or directions for {count} scanned values")
    return given or [0] * count


def _no_rows(site: Site, body: Graph, first: int, inputs: list[Any]) -> list[np.ndarray]:
    """What a loop that never ran has gathered: no rows of the declared type, or else of the type that a trial gives."""
    rows: list[Any] = [body.types.get(value) for value in body.outputs[first:]]
    if not all(isinstance(row, TensorType) and row.shape is not None for row in rows):
        try:
            _require_tensors(rows := site.call(body, inputs)[first:])
        except (InvalidArgument, OutOfRange):  # a body that should never run need not be able to
            if not all(isinstance(row, TensorType) for row in rows):
                raise
    return [
        np.empty([0, *(size if isinstance(size, int) else 0 for size in row.shape or ())], row.dtype) for row in rows
    ]


def _element(site: Site, x: Any, index: int, axis: int) -> Any:
    if isinstance(x, np.ndarray):
        return np.moveaxis(x, axis, 0)[index, ...]
    return _computed(site, xp.take, x, np.array(index), axis=axis)


def _require_tensors(gathered: Sequence[Any]) -> None:
    if not all(map(is_tensor, gathered)):
        raise InvalidModel("its body gives something other than a tensor to gather")


def _stack(site: Site, parts: Sequence[Any], axis: int) -> Any:
    _require_tensors(parts)
    normalize_axis(axis, parts[0].ndim + 1)
    if len({part.shape for part in parts}) > 1:
        raise InvalidArgument(f"a gathered output changes its shape: {sorted({part.shape for part in parts})[:4]}")
    if all(isinstance(part, np.ndarray) for part in parts):
        return np.stack(parts, axis)
    join: Callable[..., Array] = xp.stack
    while join is xp.stack or len(parts) > 1:
        groups = [list(parts[at : at + JOINED_AT_ONCE]) for at in range(0, len(parts), JOINED_AT_ONCE)]
        parts, join = [_computed(site, join, group, axis=axis) for group in groups], xp.concat
    return parts[0]


def _resized(x: Array, length: Array) -> Array:
    return xp.pad(x, [(0, length.sizes()[0] - x.shape[0]), *[(0, 0)] * (x.ndim - 1)])


def _computed(site: Site, function: Callable[..., Array], *inputs: Any, **attributes: int) -> Any:
    """A function of Arrays, applied to values without taking them off the device."""
    key = (function, *attributes.values())
    if key not in site.node.state:
        values, result = [new_value() for _ in inputs], new_value()
        node = OnnxNode(site.node.label, function, list(values), [result], attributes)
        site.node.state[key] = Graph([node], values, [result])
    return site.call(site.node.state[key], inputs)[0]
