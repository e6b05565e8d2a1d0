"""`InferenceSession`: a loaded model, ready to run."""

from __future__ import annotations

import copy
import functools
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggml_py.busy import Helpers, busy
from ggml_py.core.device import Device
from ggml_py.errors import InvalidArgument, InvalidState, InvalidType, OutOfMemory, blamed
from ggml_py.onnx.binding import IOBinding
from ggml_py.onnx.feeds import BoundFeeds, Feeder, check_shape
from ggml_py.onnx.graph import Model, ModelMetadata, Port
from ggml_py.onnx.interpreter import Interpreter
from ggml_py.onnx.options import RunOptions, config_entry
from ggml_py.onnx.ortvalue import OrtValue
from ggml_py.onnx.partition import Goal, Remainder
from ggml_py.onnx.segments import Segment, Segments
from ggml_py.onnx.value_types import Axis, OptionalType, TensorType
from ggml_py.runtime.runtime import Runtime

MAX_OUTPUT_CHOICES = 32
EXTERNAL_DATA_KEY = "session.model_external_initializers_file_folder_path"


@dataclass
class NodeArg:
    """An input or output, as ONNX Runtime describes it."""

    name: str
    type: str
    shape: list[Axis]


class InferenceSession:
    """Runs an ONNX model, given as a path, bytes or a ModelProto, or a converted file. Threads may share it."""

    def __init__(
        self,
        path_or_bytes: Any,
        sess_options: Any = None,
        providers: Sequence[Any] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        device: str = "auto",
        precision: str = "exact",
        host: str = "allow",
        threads: int | None = None,
        kernels: str = "auto",
        input_shapes: Mapping[str, Sequence[int]] | None = None,
        seed: int | None = None,
        rewrites: bool = True,
        skip_passes: Sequence[str] = (),
        print_passes: bool = False,
        weights: str | None = None,
        external_data: str | os.PathLike[str] | None = None,
    ) -> None:
        seeds = _seeds(seed)
        if _first_provider(providers) == "CPUExecutionProvider" and device == "auto":
            device = "cpu"
        if threads is None:
            threads = getattr(sess_options, "intra_op_num_threads", 0) or None
        folder = _folder(external_data or config_entry(sess_options, EXTERNAL_DATA_KEY))
        passes: dict[str, Any] = {"rewrites": rewrites, "skip_passes": skip_passes, "print_passes": print_passes}
        with busy(), closing(Helpers(1, "starter")) as aside:  # a GPU takes as long to start as a model to load
            starting = aside.submit(
                functools.partial(Runtime, device, precision, host, threads, kernels=kernels, **passes)
            )
            try:
                model, portable = self._load(path_or_bytes, weights, folder), _portable(path_or_bytes)
            except MemoryError as error:
                raise blamed("", error) from error
        self._runtime = starting.result()
        _fix_shapes(model, input_shapes or {})
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, (str, os.PathLike)) else None
        self._recipe = (
            portable,
            {
                "device": getattr(device, "name", device),
                "precision": precision,
                "host": host,
                "threads": threads,
                "kernels": kernels,
                "input_shapes": copy.deepcopy(input_shapes),
                "seed": seed,
                **copy.deepcopy(passes),
                "weights": weights,
                "external_data": folder,
            },
        )
        self._inputs = [_described(*each) for each in model.inputs.items() if each[1].value not in model.defaults]
        self._overridable = [_described(*each) for each in model.inputs.items() if each[1].value in model.defaults]
        self._outputs = [_described(*each) for each in model.outputs]
        self._metadata = model.metadata
        self._loaded: _Loaded | None = _Loaded(model, Interpreter(model, self._runtime, seeds))
        if input_shapes is not None and (examples := _examples(model)) is not None:
            self._loaded.interpreter.prepare(self._loaded.first_segment(None, None, ()), examples)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them for None. They belong to the caller."""
        return self._run(_names(output_names), None, input_feed, run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(each) for each in self.run(output_names, input_dict_ort_values, run_options)]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        names, to_host = iobinding.wanted()
        feeds, shared = iobinding.feeds()
        iobinding.deliver(self._run(names, to_host, feeds, run_options, shared))

    def explain(self, input_feed: Mapping[str, Any], output_names: Sequence[str] | None = None) -> Any:
        """Run once, and say where each step ran, why any ran on the host, and how long it took."""
        self._open()
        return self._runtime.explain(lambda: self.run(output_names, input_feed))

    @property
    def device(self) -> Device:
        return self._runtime.device

    def get_inputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return copy.deepcopy(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """Inputs that have a value of their own, and so need no feed."""
        return copy.deepcopy(self._overridable)

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    def close(self) -> None:
        """Free the weights and the device's memory now, and not only when the session is dropped."""
        loaded, self._loaded = self._loaded, None
        self._recipe = b"", {}
        if loaded:
            self._runtime.close()

    def __enter__(self) -> InferenceSession:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> Any:
        """A pickle holds the model's path or bytes, and the settings. Unpickling loads it afresh."""
        self._open()
        return self._recipe

    def __setstate__(self, recipe: Any) -> None:
        source, settings = recipe
        InferenceSession.__init__(self, source, **settings)

    def _load(self, source: Any, weights: str | None, external_data: Path | None, *, coarse: bool = True) -> Model:
        from ggml_py.onnx.loading import load  # which imports protobuf

        return load(source, weights, external_data, coarse=coarse)

    def _open(self) -> _Loaded:
        if (loaded := self._loaded) is None:
            raise InvalidState("the session is closed")
        return loaded

    def _run(
        self,
        names: tuple[str, ...] | None,
        to_host: tuple[str, ...] | None,
        feeds: Mapping[str, Any] | BoundFeeds,
        options: RunOptions | None,
        shared: tuple[tuple[str, str], ...] = (),
    ) -> list[Any]:
        loaded = self._open()
        loaded.model.check_files()
        try:
            first = loaded.first_segment(names, to_host, shared)
            values = feeds.values(loaded.feeder) if isinstance(feeds, BoundFeeds) else loaded.feeder(feeds)
            return loaded.interpreter.run(first, values, options)
        except OutOfMemory:
            raise
        except MemoryError as error:
            raise blamed("", error) from error
        finally:
            loaded.model.check_files()  # after a failure too, which changed weights may have caused


class _Loaded:
    """All that `close` lets go of."""

    def __init__(self, model: Model, interpreter: Interpreter) -> None:
        self.model, self.feeder, self.interpreter = model, Feeder(model.inputs, model.defaults), interpreter
        first_segment = functools.partial(_first_segment, model, interpreter.segments)
        self.first_segment = functools.lru_cache(MAX_OUTPUT_CHOICES)(first_segment)


def _first_segment(
    model: Model,
    segments: Segments,
    names: tuple[str, ...] | None,
    to_host: tuple[str, ...] | None,
    shared: tuple[tuple[str, str], ...],
) -> Segment:
    ports = dict(model.outputs)
    if unknown := [name for name in names or () if name not in ports]:
        raise InvalidArgument(f"there is no output named {', '.join(map(repr, unknown))}. The model has {list(ports)}")
    outputs = [ports[name].value for name in names or [name for name, _ in model.outputs]]
    on_host = outputs if to_host is None else [ports[name].value for name in to_host]
    axis_names = tuple(
        (value, tuple(None if isinstance(axis, int) else axis or (value, at) for at, axis in enumerate(declared.shape)))
        for value, declared in model.inputs.values()
        if isinstance(declared, TensorType) and declared.shape
    )
    pairs = [(ports[output].value, model.inputs[source].value) for output, source in shared]
    pairs = [pair for pair in pairs if outputs.count(pair[0]) == 1]  # under a second name it needs memory of its own
    return segments.get(Remainder(Goal(tuple(outputs), frozenset(on_host), tuple(pairs)), axis_names))


def _names(names: Sequence[str] | None) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, Iterable) and not isinstance(names, (str, Mapping)):
        chosen = tuple(names)
        if all(isinstance(name, str) for name in chosen):
            return chosen or None
    raise InvalidType(f"the outputs must be a list of names or None, not this {type(names).__name__}")


def _portable(source: Any) -> str | bytes:
    if isinstance(source, (str, os.PathLike)):
        return os.path.abspath(os.fsdecode(source))
    return source.SerializeToString() if hasattr(source, "SerializeToString") else bytes(source)


def _folder(path: Any) -> Path | None:
    if not isinstance(path, (str, os.PathLike)):
        raise InvalidType(f"external_data must be the path of a folder, not {type(path).__name__}")
    if "\0" in (name := os.fsdecode(path)):
        raise InvalidArgument(f"no folder can have the name {name!r}")
    return Path(name).absolute() if name else None


def _seeds(seed: int | None) -> np.random.SeedSequence:
    try:
        return np.random.SeedSequence(seed)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(f"seed must be a non-negative integer or None, not {seed!r}") from error


def _first_provider(providers: Sequence[Any] | None) -> Any:
    if isinstance(providers, str):
        raise InvalidType(f"providers must be a list of names, not {providers!r}")
    first = next(iter(providers or ()), None)
    return first[0] if isinstance(first, tuple) else first


def _described(name: str, port: Port) -> NodeArg:
    held = port.type.element if isinstance(port.type, OptionalType) else port.type
    return NodeArg(name, str(port.type or ""), list(held.shape or ()) if isinstance(held, TensorType) else [])


def _fix_shapes(model: Model, shapes: Mapping[str, Sequence[int]]) -> None:
    tensors = {name: port.type for name, port in model.inputs.items() if isinstance(port.type, TensorType)}
    for name, sizes in shapes.items():
        if name not in tensors:
            raise InvalidArgument(f"input_shapes names {name!r}, and the model's tensor inputs are {list(tensors)}")
        try:
            shape = tuple(map(operator.index, sizes))
        except TypeError as error:
            raise InvalidType(f"input_shapes[{name!r}] must be a list of integers, not {sizes!r}") from error
        if min(shape, default=0) < 0:
            raise InvalidArgument(f"input_shapes[{name!r}] has a negative size: {list(shape)}")
        check_shape(shape, tensors[name], f"input_shapes[{name!r}]")
        model.inputs[name] = Port(model.inputs[name].value, TensorType(tensors[name].dtype, shape))


def _examples(model: Model) -> dict[int, np.ndarray] | None:
    """A stand-in for each feed, if all their shapes are fixed."""
    examples = {}
    for value, declared in model.inputs.values():
        if value not in model.defaults:
            if (
                not isinstance(declared, TensorType)
                or declared.shape is None
                or not (all(isinstance(size, int) for size in declared.shape))
            ):
                return None
            element = np.array("", object) if declared.dtype.hasobject else np.ones((), declared.dtype)
            examples[value] = np.broadcast_to(element, declared.shape)  # type: ignore[arg-type]
    return examples
