"""The arguments and results that a stage uses where they lie. A decoder has dozens, so they go in groups."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from ggml_py.backends.binding import Binding
from ggml_py.backends.executor import Executor
from ggml_py.backends.memory import AnyArray
from ggml_py.compiler.plan import Alias, Stage


class _Aliases:
    def __init__(self, aliases: Iterable[Alias], binding: Binding) -> None:
        aliases = list(aliases)
        self.inputs, self.outputs = [each.input for each in aliases], [each.output for each in aliases]
        self.buffers = tuple(binding.buffer(each.store.buffer) for each in aliases)


class Attachments:
    def __init__(self, stage: Stage, executor: Executor, binding: Binding) -> None:
        self._executor, self._binding = executor, binding
        inputs = [each for each in stage.uploads if each.view.buffer.space == "input"]
        outputs = [each for each in stage.downloads if each.view.buffer.space == "output"]
        self._inputs = [value for value, _ in inputs]
        self._outputs = [(value, view.dtype, [binding.size(size) for size in view.shape]) for value, view in outputs]
        self._buffers = tuple(binding.buffer(view.buffer) for _, view in inputs + outputs)
        self._updates = _Aliases((each for each in stage.aliases if each.kind == "update"), binding)
        alike = defaultdict(list)
        for alias in stage.aliases:
            if alias.kind == "append":
                alike[tuple(map(binding.size, alias.shape)), tuple(map(binding.size, alias.store.shape))].append(alias)
        self._appends = [(shape, room, _Aliases(aliases, binding)) for (shape, room), aliases in alike.items()]

    def attach(self, values: list[Any], alive: list[AnyArray]) -> None:
        """Gives each result its memory, in `values`."""
        executor, binding, sizes = self._executor, self._binding, self._binding.size_list
        if (group := self._updates).buffers:
            arrays = executor.attach(binding, group.buffers, [values[value] for value in group.inputs])
            for value, array in zip(group.outputs, arrays):
                values[value] = array
        for shape, room, group in self._appends:
            shapes = tuple([sizes[at] for at in shape]), tuple([sizes[at] for at in room])
            arrays = executor.extend(binding, group.buffers, [values[value] for value in group.inputs], *shapes)
            for value, array in zip(group.outputs, arrays):
                values[value] = array
        if self._buffers:  # last, since a result that copies an argument takes over its value
            arrays = [values[value] for value in self._inputs]
            for value, dtype, indices in self._outputs:
                values[value] = executor.empty(tuple([sizes[at] for at in indices]), dtype)
                arrays.append(values[value])
            alive += executor.attach(binding, self._buffers, arrays)
