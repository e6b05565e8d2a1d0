"""A checked ONNX graph in plain Python. Every value has a number that is unique in the whole model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ggml_py.array import Array


@dataclass(eq=False, slots=True)
class Node:
    label: str  # how errors name it
    function: Callable[..., Any]
    inputs: list[int | None]  # None where an optional one is absent
    outputs: list[int | None]
    attributes: dict[str, Any]
    opset: int
    eager: bool = False
    wants_site: bool = False
    captures: list[int] = field(default_factory=list)  # outer values that its subgraphs read
    state: dict[Any, Any] = field(default_factory=dict)  # the operator's own, kept as long as the model

    @property
    def reads(self) -> list[int]:
        return [value for value in self.inputs if value is not None] + self.captures


@dataclass(eq=False)
class Graph:
    nodes: list[Node]  # each after those that it reads
    inputs: list[int]
    outputs: list[int]


Constants = dict[int, Array]
