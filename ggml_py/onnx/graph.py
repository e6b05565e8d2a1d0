"""A checked ONNX model in plain Python. Values go by numbers, each defined once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ggml_py.array import Array
from ggml_py.onnx.mapped import MappedFile
from ggml_py.onnx.value_types import ValueType

Constants = dict[int, Array]
new_value = itertools.count().__next__


class Accepted(NamedTuple):
    """What an input of an operator may be."""

    forms: frozenset[str]  # such as "a tensor"
    refused_kinds: str  # of numpy's dtypes


@dataclass(eq=False, slots=True)
class OnnxNode:
    label: str  # how errors name it
    function: Callable[..., Any]
    inputs: list[int | None]  # None where an optional one is absent
    outputs: list[int | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    opset: int = 0
    eager: bool = False
    wants_site: bool = False
    structural: bool = False
    accepts: tuple[Accepted, ...] = ()  # for each input; the last stands for any further ones
    captures: list[int] = field(default_factory=list)  # outer values that its subgraphs read
    state: dict[Any, Any] = field(default_factory=dict)  # the operator's own, kept as long as the model

    @property
    def reads(self) -> list[int]:
        present: Any = [value for value in self.inputs if value is not None] if None in self.inputs else self.inputs
        return present + self.captures


@dataclass(eq=False)
class Graph:
    nodes: list[OnnxNode]  # each after those that it reads
    inputs: list[int]
    outputs: list[int]
    types: dict[int, ValueType | None] = field(default_factory=dict)  # of those, as far as they are declared


class Port(NamedTuple):
    """An input or output of a model."""

    value: int
    type: ValueType | None


@dataclass
class ModelMetadata:
    producer_name: str = ""
    graph_name: str = ""
    domain: str = ""
    description: str = ""
    graph_description: str = ""
    version: int = 0
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass
class Model:
    nodes: list[OnnxNode]
    constants: Constants  # of the subgraphs too
    inputs: dict[str, Port]  # one that is among the constants needs no feed
    outputs: list[tuple[str, Port]]
    denotations: dict[str, list[str]]  # what each axis of an input stands for, such as "DATA_BATCH"
    metadata: ModelMetadata
    mapped_files: list[MappedFile]


def forwarding(label: str, inputs: Sequence[int | None], outputs: Sequence[int | None]) -> OnnxNode:
    """A node that gives values other numbers."""
    return OnnxNode(label, _forward, list(inputs), list(outputs), structural=True)


def _forward(*values: Any) -> tuple[Any, ...]:
    return values
