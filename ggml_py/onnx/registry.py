"""Declaring operators. A function's signature is the declaration: inputs by position, attributes by keyword."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])
OLDEST_OPSET = 7
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "com.microsoft": 1}


@dataclass(frozen=True)
class Operator:
    name: str
    domain: str
    since: int
    function: Callable[..., Any]
    eager: bool

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function, eval_str=True)


OPERATORS: dict[tuple[str, str], list[Operator]] = {}


def operator(name: str, *, since: int = 1, domain: str = "", eager: bool = False) -> Callable[[Function], Function]:
    """The function gives `name` its meaning from opset `since` until another function's `since`.

    It takes and returns Arrays; a list for a sequence, None for an absent input, and a tuple for several outputs.
    An `eager` one takes and returns numpy arrays instead, so its output shapes may depend on its input values. If it
    also has the keyword `site`, its inputs may be DeviceArrays.
    """
    def register(function: Function) -> Function:
        OPERATORS.setdefault((domain, name), []).append(Operator(name, domain, since, function, eager))
        return function

    return register


def find_operator(domain: str, name: str, opset: int) -> Operator | None:
    versions = [each for each in OPERATORS.get((domain, name), []) if each.since <= opset]
    return max(versions, key=lambda each: each.since, default=None)
