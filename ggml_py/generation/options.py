"""How one call generates."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

from ggml_py.errors import InvalidArgument, InvalidType

# The type, the least and the greatest value, and those in words.
_NUMBERS: dict[str, tuple[type, float, float, str]] = {
    "max_tokens": (Integral, 0, math.inf, "an integer of 0 or more"),
    "temperature": (Real, 0, math.inf, "a number of 0 or more"),
    "top_k": (Integral, 0, math.inf, "an integer of 0 or more"),
    "top_p": (Real, 0, 1, "a number from 0 to 1"),
    "min_p": (Real, 0, 1, "a number from 0 to 1"),
    "repetition_penalty": (Real, math.ulp(0), math.inf, "a number above 0"),
    "seed": (Integral, 0, math.inf, "an integer of 0 or more"),
    "context_length": (Integral, 1, math.inf, "a positive integer"),
    "head_size": (Integral, 1, math.inf, "a positive integer"),
    "a token id": (Integral, 0, 2**63, "an integer of 0 or more"),
}
_ASK_FOR_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
_GREEDY = {"temperature": 0, "top_k": 1, "top_p": 0}  # any one is enough


class GenerationOptions(NamedTuple):
    max_tokens: int | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: tuple[str | int, ...] = ()
    ignore_eos: bool = False

    @property
    def is_greedy(self) -> bool:
        return any(getattr(self, name) == value for name, value in _GREEDY.items())

    def overridden(self, given: Mapping[str, Any], samples: bool = True) -> "GenerationOptions":
        """Unless `samples`, the result is greedy if none of the given settings asks for sampling."""
        if unknown := [name for name in given if name not in self._fields]:
            raise InvalidType(f"there is no setting {unknown[0]!r}. The settings are {', '.join(self._fields)}")
        chosen = {name: _checked(name, value) for name, value in given.items() if value is not None}
        if not chosen.keys().isdisjoint(_ASK_FOR_SAMPLING):  # and so what made these options greedy is dropped
            inherited = [name for name, value in _GREEDY.items() if getattr(self, name) == value]
            chosen = {name: self._field_defaults[name] for name in inherited} | chosen
        elif not samples:
            chosen["temperature"] = 0.0
        return self._replace(**chosen)


def number(name: str, value: Any) -> Any:
    kind, least, greatest, wanted = _NUMBERS[name]
    if not isinstance(value, kind) or isinstance(value, bool):
        raise InvalidType(f"{name} must be {wanted}, not {value!r}")
    result = int(value) if kind is Integral else float(value)  # type: ignore[call-overload, arg-type]
    if not least <= result <= greatest or result == math.inf:
        raise InvalidArgument(f"{name} must be {wanted}, not {value!r}")
    return result


def _checked(name: str, value: Any) -> Any:
    if name == "ignore_eos":
        return bool(value)
    if name != "stop":
        return number(name, value)
    stops = list(value) if isinstance(value, Iterable) and not isinstance(value, (str, bytes)) else [value]
    if not all(isinstance(each, (str, Integral)) for each in stops):
        raise InvalidType(f"stop must be a string, a token id or a list of those, not {value!r}")
    if "" in stops:
        raise InvalidArgument("a stop string cannot be empty")
    return tuple(each if isinstance(each, str) else number("a token id", each) for each in stops)
