"""A checked ONNX model in plain Python. Values go by numbers, each defined once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ggml_py.array import Array
from ggml_py.onnx.mapped import MappedFile
from ggml_py.onnx.value_types import ValueType
from ggml_py.onnx.weights import NamedWeights

Constants = dict[int, Array]
# Loading numbers a model's values and nodes from 0, alike in every process. These serve what is made later.
new_value, _new_number = itertools.count(1 << 40).__next__, itertools.count(-1, -1).__next__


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
    number: int = field(default_factory=_new_number)

    @property
    def reads(self) -> list[int]:
        present: Any = [value for value in self.inputs if value is not None] if None in self.inputs else self.inputs
        return present + self.captures

    @property
    def computes_on_host(self) -> bool:
        return self.eager and not self.wants_site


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


class Ports(NamedTuple):
    inputs: dict[str, Port]
    outputs: list[tuple[str, Port]]
    defaults: frozenset[int]  # the inputs that have an initializer, and so need no feed
    denotations: dict[str, list[str]]  # what each axis of an input stands for, such as "DATA_BATCH"


class Body(NamedTuple):
    nodes: list[OnnxNode]
    constants: Constants  # of the subgraphs too
    numbered: list[OnnxNode]  # likewise


@dataclass
class Model:
    inputs: dict[str, Port]
    outputs: list[tuple[str, Port]]
    defaults: frozenset[int]
    denotations: dict[str, list[str]]
    metadata: ModelMetadata
    mapped_files: list[MappedFile]
    weights: NamedWeights
    body: Callable[[], Body]  # which may take as long as a trace, the first time
    digest: bytes | None  # of its files and how they were loaded. Without one, its plans are not saved.

    def has_its_digest(self) -> bool:
        return all(file.is_untouched() for file in self.mapped_files)

    def check_files(self) -> None:
        for file in self.mapped_files:
            file.check()


def number_nodes(nodes: Sequence[OnnxNode]) -> list[OnnxNode]:
    """These and the nodes of their subgraphs, each at the position of its new number."""
    numbered = list(nodes)
    for number, node in enumerate(numbered):
        node.number = number
        for attribute in node.attributes.values():
            numbered += attribute.nodes if isinstance(attribute, Graph) else ()
    return numbered


def forwarding(label: str, inputs: Sequence[int | None], outputs: Sequence[int | None]) -> OnnxNode:
    """A node that gives values other numbers."""
    return OnnxNode(label, _forward, list(inputs), list(outputs), structural=True)


def _forward(*values: Any) -> tuple[Any, ...]:
    return values
