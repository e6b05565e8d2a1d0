"""A plan as text. Values are v0, v1...; a view is its buffer, its shape, and any strides and offset."""

from collections.abc import Iterator

from ggml_py.compiler.plan import Dispatch, HostStep, Loop, Plan, Stage
from ggml_py.compiler.views import Buffer, View
from ggml_py.ir.printing import constant_text, type_text, value_text, with_origin
from ggml_py.ir.sizes import hint, same

_VERBS = {"append": "extends", "update": "overwrites"}


def plan_text(plan: Plan) -> str:
    lines = [f"on the {plan.where.upper()}, in {plan.mode.name.lower()} mode", *_guards(plan)]
    lines += [f"v{value} = argument {position}" for value, position in plan.arguments.items()]
    lines += [f"v{value} = {constant_text(node)}" for value, node in plan.constants.items()]
    lines += [f"for each shape: {_host_step(step)}" for step in plan.shape_steps]
    buffers: dict[Buffer, str] = {}
    for number, stage in enumerate(plan.stages):
        lines += [f"stage {number}:", *(f"  {line}" for line in _stage(stage, buffers))]
    lines += [
        f"check the range by v{value}, or retry in {to.fallback.name.lower()} mode" for value, to in plan.range_checks
    ]
    lines.append(f"return {', '.join(f'v{value}' for value in plan.outputs)}")
    for buffer, name in buffers.items():
        content = constant_text(buffer.weights) if buffer.weights else type_text(buffer.dtype, (buffer.size,))
        lines.append(f"{name}: {content}")
    return "\n".join(lines)


def _guards(plan: Plan) -> Iterator[str]:
    defined = len(plan.hints) - sum(guard.defines for guard in plan.guards)
    yield "traced at " + ", ".join(f"s{symbol} = {value}" for symbol, value in enumerate(plan.hints[:defined]))
    for guard in plan.guards:
        symbols = ", ".join(f"s{defined + at}" for at in range(guard.defines))
        yield f"{symbols} = {guard}" if symbols else f"guard {guard}"
        defined += guard.defines


def _host_step(step: HostStep) -> str:
    call = f"{step.op}({', '.join(f'v{value}' for value in step.inputs)}) {value_text(step.attrs)}".rstrip()
    return with_origin(f"v{step.output} = host {call}", step.origin)


def _stage(stage: Stage, buffers: dict[Buffer, str]) -> Iterator[str]:
    def text(view: View) -> str:
        name = buffers.setdefault(view.buffer, f"{view.buffer.space}{len(buffers)}")
        strides = "" if _looks_dense(view) else f" by {value_text(view.strides)}"
        offset = "" if same(view.offset, 0) else f" from {value_text(view.offset)}"
        return f"{name}[{', '.join(map(value_text, view.shape))}{strides}{offset}]"

    def line(each: Dispatch) -> str:
        call = f"{each.label}({', '.join(map(text, each.reads))})"
        return with_origin(f"{text(each.write)} = {call}{'' if each.barrier else ', no barrier'}", each.origin)

    yield from map(_host_step, stage.host_steps)
    yield from (f"{text(view)} = v{value}" for value, view in stage.uploads)
    yield from (f"v{each.output} {_VERBS[each.kind]} v{each.input} in {text(each.store)}" for each in stage.aliases)
    for each in stage.dispatches:
        if type(each.kernel) is Loop:
            yield with_origin(f"repeat {value_text(each.kernel.steps)} times, from these places:", each.origin)
            yield from (f"  {line(step)}" for step in each.kernel.body)
        else:
            yield line(each)
    yield from (f"v{value} = {text(view)}" for value, view in stage.downloads)


def _looks_dense(view: View) -> bool:
    """At the traced sizes: asking the view would leave guards."""
    step = 1
    for size, stride in zip(reversed(view.shape), reversed(view.strides)):
        if hint(size) != 1 and hint(stride) != step:
            return False
        step *= hint(size)
    return True
