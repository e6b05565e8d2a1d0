"""Checking a node against the signature of its operator's function."""

import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from ggml_py.errors import InvalidModel, Unsupported
from ggml_py.onnx.dtypes import type_name
from ggml_py.onnx.element_types import refused_kinds
from ggml_py.onnx.graph import Accepted
from ggml_py.onnx.loading.tensors import element_type
from ggml_py.onnx.registry import Operator
from ggml_py.onnx.values import FORMS

_ANYTHING = (Any, object, inspect.Parameter.empty)
_NONE = type(None)


class Signature:
    def __init__(self, operator: Operator) -> None:
        parameters = operator.signature.parameters.values()
        self._name = operator.name
        self._inputs = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
        self._variadic = next((each for each in parameters if each.kind is each.VAR_POSITIONAL), None)
        self._attributes = {each.name: each for each in parameters if each.kind is each.KEYWORD_ONLY}
        self._takes_any_attribute = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.wants_site = self._attributes.pop("site", None) is not None
        self.accepts = tuple(
            Accepted(_forms(each.annotation), refused_kinds(operator.name, at))
            for at, each in enumerate(filter(None, (*self._inputs, self._variadic)))
        )
        self._refuses_some = any(each.annotation is None for each in self._inputs)
        self._fewest = sum(each.default is each.empty for each in self._inputs)
        self._required = [name for name, each in self._attributes.items() if each.default is each.empty]

    def inputs(self, given: list[int | None]) -> list[int | None]:
        """The arguments to call with: those left off the end take their defaults."""
        inputs = list(given)
        while inputs and inputs[-1] is None:
            inputs.pop()
        if len(inputs) > len(self._inputs) and not self._variadic:
            raise InvalidModel(f"it has {len(inputs)} inputs, and {self._name} takes at most {len(self._inputs)}")
        inputs += [None] * (self._fewest - len(inputs))
        if None in inputs or self._refuses_some:
            self._check_presence(inputs)
        return inputs

    def _check_presence(self, inputs: list[int | None]) -> None:
        for position, value in enumerate(inputs):
            parameter = self._inputs[position] if position < len(self._inputs) else self._variadic
            if parameter and parameter.annotation is None:  # declared only to be refused
                if value is not None:
                    raise Unsupported(f"input {position} ({parameter.name}) of {self._name}")
            elif value is None and parameter and not _admits_none(parameter.annotation):
                raise InvalidModel(f"it lacks input {position} ({parameter.name})")

    def attribute(self, name: str, value: Any) -> Any:
        """The value to call with."""
        if name in self._attributes:
            return self._fitted(name, value, self._attributes[name].annotation)
        if self._takes_any_attribute and isinstance(name, str) and name != "site":
            return value
        raise Unsupported(f"attribute {name!r} of {self._name}")

    def require(self, names: Any) -> None:
        if missing := [name for name in self._required if name not in names]:
            raise InvalidModel(f"it lacks the attribute {missing[0]!r}")

    def _element_type(self, name: str, number: int) -> np.dtype:
        if (dtype := element_type(number)).kind in refused_kinds(self._name):
            raise InvalidModel(f"its attribute {name!r} cannot be the type {type_name(dtype)}")
        return dtype

    def _fitted(self, name: str, value: Any, annotation: Any) -> Any:
        if type(value) is annotation:
            return value
        choices = list(_choices(annotation))
        for choice in choices:
            kind = get_origin(choice) or choice
            if choice in _ANYTHING or (kind is Literal and any(_same(value, each) for each in get_args(choice))):
                return value
            if kind is np.dtype and type(value) is int:
                return None if value == 0 and _NONE in choices else self._element_type(name, value)
            if kind is bool and type(value) is int:
                return bool(value)
            if isinstance(value, list) and isinstance(kind, type) and (kind is tuple or isinstance(value, kind)):
                elements = [self._fitted(name, each, (get_args(choice) or [Any])[0]) for each in value]
                return tuple(elements) if kind is tuple else elements
            if isinstance(kind, type) and isinstance(value, kind) and not (isinstance(value, str) and kind is not str):
                return value
        if any(type(value) in map(type, get_args(choice)) for choice in choices if get_origin(choice) is Literal):
            raise Unsupported(f"{name}={value!r} in {self._name}")
        raise InvalidModel(
            f"its attribute {name!r} must be {inspect.formatannotation(annotation)}, not {type(value).__name__}"
        )


signature_of = functools.cache(Signature)


def _same(a: Any, b: Any) -> bool:
    return type(a) is type(b) and a == b


def _choices(annotation: Any) -> Iterator[Any]:
    yield from get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else [annotation]


def _admits_none(annotation: Any) -> bool:
    return any(choice in (_NONE, *_ANYTHING) for choice in _choices(annotation))


def _forms(annotation: Any) -> frozenset[str]:
    choices = [_NONE if choice is None else get_origin(choice) or choice for choice in _choices(annotation)]
    return frozenset(
        FORMS.values() if any(each in _ANYTHING for each in choices) else (FORMS[each] for each in choices)
    )
