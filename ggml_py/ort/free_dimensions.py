"""ONNX Runtime's free dimension overrides: sizes for the axes that a model leaves open."""

from dataclasses import dataclass, field, replace

from ggml_py.errors import InvalidArgument
from ggml_py.onnx.graph import Model, Port
from ggml_py.onnx.value_types import Axis, TensorType


@dataclass
class FreeDimensions:
    by_name: dict[str, int] = field(default_factory=dict)
    by_denotation: dict[str, int] = field(default_factory=dict)  # in lower case

    def fix(self, model: Model) -> None:
        """An output's axis follows the input's axis of the same name."""
        fixed: dict[Axis, Axis] = {}
        for name, (value, declared) in model.inputs.items():
            if isinstance(declared, TensorType) and declared.shape:
                shape = tuple(self._size(name, *axis) for axis in zip(declared.shape, model.denotations[name]))
                fixed |= {axis: size for axis, size in zip(declared.shape, shape) if axis and axis != size}
                model.inputs[name] = Port(value, replace(declared, shape=shape))
        for at, (name, (value, declared)) in enumerate(model.outputs):
            if isinstance(declared, TensorType) and declared.shape:
                shape = tuple(fixed.get(axis, axis) for axis in declared.shape)
                model.outputs[at] = name, Port(value, replace(declared, shape=shape))

    def _size(self, name: str, axis: Axis, denotation: str) -> Axis:
        """A negative size leaves the axis free."""
        own = self.by_name.get(axis) if isinstance(axis, str) else axis
        sizes = {size for size in (own, self.by_denotation.get(denotation.lower())) if size is not None and size >= 0}
        if len(sizes) > 1:
            raise InvalidArgument(f"the overrides give an axis of input {name!r} two sizes: {sorted(sizes)}")
        return sizes.pop() if sizes else axis
