"""`Scan`, and a `Loop` with a known count, as one `scan` that a GPU repeats by itself.

Each gives None, or raises, where the eager operator must run instead. That one also reports what is wrong with a model.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.array.loops import Arrays, rolled_scan
from ggml_py.onnx.graph import Graph
from ggml_py.onnx.operators import control

TraceBody = Callable[[Graph, Sequence[Array]], list[Array]]
MOST_STEPS = 1 << 16  # of a Loop: `terminate` takes effect only between plans


class NotTraceable(Exception):
    """A body needs values, or gives something other than tensors."""


def _is_true(condition: Array) -> bool:
    return condition.node.is_constant and condition.dtype == bool and condition.size == 1 and bool(condition)


def _loop(
    trace_body: TraceBody, trip_count: Array | None, condition: Array | None, *initial: Array, body: Graph
) -> Arrays | None:
    if trip_count is None or trip_count.dtype != xp.int64 or trip_count.size != 1:
        return None
    if condition is not None and not _is_true(condition):
        return None
    control.require_loop_body(body, len(initial))
    if not 0 < (count := trip_count.sizes()[0]) <= MOST_STEPS:
        return None
    counter_shape, condition_shape = control.shapes_of_counter_and_condition(body)

    def step(state: Arrays, now: Arrays) -> tuple[list[Array], list[Array]]:
        going = xp.ones(condition_shape, dtype=bool)
        going, *results = trace_body(body, [xp.reshape(now[0], counter_shape), going, *state])
        if not _is_true(going):
            raise NotTraceable
        return results[: len(state)], results[len(state) :]

    last, gathered = rolled_scan(step, initial, [xp.arange(count)])
    return *last, *gathered


def _scan(
    trace_body: TraceBody,
    *inputs: Array,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Arrays | None:
    def in_order(arrays: Sequence[Array], directions: Sequence[int]) -> list[Array]:
        return [xp.flip(x, axis=0) if back else x for x, back in zip(arrays, control.for_each(directions, len(arrays)))]

    def step(state: Arrays, now: Arrays) -> tuple[list[Array], list[Array]]:
        results = trace_body(body, [*state, *now])
        return results[:count], results[count:]

    count = control.state_count(inputs, num_scan_inputs, body)
    xs = [
        xp.moveaxis(x, axis, 0) for x, axis in zip(inputs[count:], control.for_each(scan_input_axes, num_scan_inputs))
    ]
    if any(x.shape[0] != xs[0].shape[0] for x in xs) or xs[0].shape[0] == 0:
        return None
    last, gathered = rolled_scan(step, inputs[:count], in_order(xs, scan_input_directions))
    axes = control.for_each(scan_output_axes, len(gathered))
    return *last, *(xp.moveaxis(y, 0, axis) for y, axis in zip(in_order(gathered, scan_output_directions), axes))


TRACED: dict[Any, Callable[..., Arrays | None]] = {control.loop: _loop, control.scan: _scan}
