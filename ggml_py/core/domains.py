"""Checks on an operator's plain arguments. Each returns what C takes, or raises a `TypeError` or `ValueError`."""

from collections.abc import Callable
from enum import IntEnum
from functools import cache
from numbers import Real
from operator import index
from typing import Any

Domain = Callable[[Any], Any]


def integer(value: Any) -> int:
    return index(value)


def natural(value: Any) -> int:
    if (number := index(value)) < 0:
        raise ValueError(f"{number} is negative")
    return number


def positive(value: Any) -> int:
    if (number := index(value)) < 1:
        raise ValueError(f"{number} is less than 1")
    return number


def padding(value: Any) -> int:
    """The kernels find a window's place in 32-bit arithmetic."""
    if (number := natural(value)) > 65535:
        raise ValueError(f"{number} is more than 65535")
    return number


def real(value: Any) -> Any:
    if type(value) is not float and not isinstance(value, Real):
        raise TypeError(f"{value!r} is not a number")
    return value


def boolean(value: Any) -> bool:
    if value not in (False, True):
        raise TypeError(f"{value!r} is neither True nor False")
    return bool(value)


def four_sizes(values: Any) -> list[int]:
    sizes = [natural(value) for value in values]
    if len(sizes) != 4:
        raise ValueError(f"{sizes} is not four sizes")
    return sizes


@cache
def member_of(kind: type[IntEnum]) -> Domain:
    members = frozenset(kind)

    def check(value: Any) -> int:
        if (number := index(value)) not in members:
            raise ValueError(f"{number} is not a gg.{kind.__name__}")
        return number

    return check
