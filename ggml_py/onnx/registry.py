"""Declaring operators. A function's signature is the declaration: inputs by position, attributes by keyword."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
Flag = Literal[0, 1]  # runtimes disagree on what any other number means
OLDEST_OPSET = 7
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "com.microsoft": 1}


@dataclass(frozen=True)
class Operator:
    name: str
    domain: str
    since: int
    function: Callable[..., Any]
    eager: bool
    structural: bool

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)


OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def operator(
    name: str,
    *,
    since: int = 1,
    domain: str = "",
    eager: bool = False,
    structural: bool = False,
) -> Callable[[Function], Function]:
    """The function gives `name` its meaning from opset `since` until another function's `since`.

    It takes and returns Arrays; a list for a sequence, None for an absent input, and a tuple for several outputs.
    An `eager` one takes and returns numpy arrays instead, so its output shapes may depend on its input values. If it
    also has the keyword `site`, its inputs may be DeviceArrays. A `structural` one only hands tensors on, in or out of
    sequences and optionals, and so takes any of these.

    Annotations are checked at load. An attribute's value must be of its type, or among its `Literal`s; one annotated
    `np.dtype` is converted from ONNX's number. Only an input that admits None may be absent. Whether
    an input is a tensor, a list or a dict is checked when it is known, as is its type, by `element_types.py`.
    """

    def register(function: Function) -> Function:
        OPERATORS.setdefault((domain, name), []).append(Operator(name, domain, since, function, eager, structural))
        return function

    return register


def find_operator(domain: str, name: str, opset: int) -> Operator | None:
    versions = [each for each in OPERATORS.get((domain, name), []) if each.since <= opset]
    return max(versions, key=lambda each: each.since, default=None)
