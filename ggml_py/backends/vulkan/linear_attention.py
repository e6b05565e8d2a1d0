"""Linear attention. A few threads keep one column of a head's state in registers, and walk the tokens in order."""

import operator
from typing import Any

from ggml_py.backends.vulkan import transcendental as real
from ggml_py.backends.vulkan.kernel import Kernel, Limits
from ggml_py.backends.vulkan.spirv import Variable
from ggml_py.backends.vulkan.values import Value, dot
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import ceil_div, product, same

LARGEST_KEY = 512


def team_size(limits: Limits) -> int:
    return min(8, limits.subgroup_size)


def recur(kernel: Kernel, y: View, last: View, operands: tuple[View, ...], retrieves: bool) -> None:
    """The operands are those of the primitive. `y` and `last` are the two parts of its result."""
    q, k, v, decay, beta, first = operands
    team, size, columns = team_size(kernel.limits), int(k.shape[-1]), (*first.shape[:2], first.shape[3])
    member, index, count = (
        kernel.thread % team,
        (kernel.group * kernel.threads + kernel.thread) // team,
        product(columns),
    )
    row, head, column = kernel.unravel(index.at_most(kernel.size(count - 1)), columns)
    is_mine, share = index < kernel.size(count), ceil_div(size, team)
    places = [member * share + at for at in range(share)]

    def load(view: View, *at: Any) -> Value:
        return kernel.read(view, kernel.dot(at, view.strides))[0]

    def along_key(view: View, before: tuple[Any, ...], *after: Any) -> list[Value]:
        """Zeros follow a key's end."""
        values = [load(view, *before, place.at_most(size - 1), *after) for place in places]
        return [(place < size).select(each, 0) for place, each in zip(places, values)] if size % team else values

    def across_key(a: list[Value], b: list[Value]) -> Value:
        if size % team:  # or an infinite value would have left NaN there
            b = [(place < size).select(each, 0) for place, each in zip(places, b)]
        return dot(a, b).across(team, operator.add)

    held = list(map(Variable, along_key(first, (row, head), column)))
    for step in kernel.loop(0, kernel.size(q.shape[1]), unroll=False):
        token, by_head = (row, step, head), same(decay.shape[-1], 1)
        factors = [real.exp(load(decay, *token))] * share if by_head else list(map(real.exp, along_key(decay, token)))
        key, state = along_key(k, token), [variable.get() * factor for variable, factor in zip(held, factors)]
        update = load(v, *token, column)
        update = (update - across_key(key, state) if retrieves else update) * load(beta, *token)
        state = [each.call("Fma", update, old) for each, old in zip(key, state)]
        for variable, value in zip(held, state):
            variable.set(value)
        for query in kernel.loop(0, kernel.size(q.shape[3])):
            total = across_key(along_key(q, (*token, query)), state)
            with kernel.when(is_mine & member.equals(0)):
                kernel.write(y, kernel.dot([*token, query, column], y.strides), [total])
    for place, variable in zip(places, held):
        with kernel.when(is_mine & (place < size)):
            kernel.write(last, kernel.dot([row, head, place, column], last.strides), [variable.get()])
