"""`jit`: run a function written on symbolic arrays."""

import functools
import itertools
import sys
from collections.abc import Callable, Hashable
from typing import Any, overload

import numpy as np

from ggml_py.array import trees
from ggml_py.array.base import Array, from_foreign_array, is_foreign_array
from ggml_py.array.snapshots import snapshot
from ggml_py.errors import InvalidType
from ggml_py.ir.node import Result, current_trace
from ggml_py.runtime.function import Argument, Function
from ggml_py.runtime.runtime import Runtime

_ARRAYS = (np.ndarray, np.generic, Array)
_UNCHANGING = {bool, int, float, str, bytes, type(None)}


class Jitted:
    """A function that takes arrays and returns numpy's, alone or in lists, tuples and dicts.

    Its Python runs once for a family of input shapes. Arguments that are not arrays, and arrays that it closes over,
    are constants of that trace.
    """

    def __init__(self, function: Callable[..., Any], settings: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self._function, self._settings, self._runtime = function, settings, Runtime(**settings)
        self._traced = Function(self._runtime, functools.partial(_trace, function))

    def __reduce__(self) -> Any:
        """A decorated function is pickled by name, as any other is. Plans are not kept."""
        name = getattr(self, "__qualname__", "")
        is_decorated = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_decorated else (Jitted, (self._function, self._settings))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arrays: list[Any] = []
        objects: list[Any] = []

        def is_array(value: Any) -> bool:
            if type(value) in _UNCHANGING:
                return False
            if isinstance(value, _ARRAYS) or is_foreign_array(value):
                return True
            if not trees.is_container(type(value)):  # whose parts are in the treedef
                objects.append(value)
            return False

        treedef = trees.flatten((args, kwargs), is_array, arrays)
        if any(isinstance(x, Array) for x in arrays):  # called by a function that is being traced
            return self._function(*args, **kwargs)
        arrays = [x if isinstance(x, _ARRAYS) else from_foreign_array(x) for x in arrays]
        try:
            hash(treedef)
        except TypeError as error:
            raise InvalidType(f"an argument must be an array or a hashable constant: {error}") from error
        arrays = [np.asarray(x, x.dtype.newbyteorder("=")) for x in arrays]
        # When an object has been changed in place, its earlier traces go, and their weights with them.
        results, result_treedef = self._traced(treedef, arrays, snapshot(objects) if objects else None)
        return trees.unflatten(result_treedef, iter(results))

    def explain(self, *args: Any, **kwargs: Any) -> Any:
        """Run once, and say where each step ran and how long it took."""
        return self._runtime.explain(lambda: self(*args, **kwargs))


def _trace(function: Callable[..., Any], treedef: Hashable, argument: Argument) -> tuple[list[Result], Hashable]:
    current_trace().scope.is_exposed = True
    args, kwargs = trees.unflatten(treedef, (Array(argument(position)) for position in itertools.count()))
    arrays: list[Array] = []
    result_treedef = trees.flatten(function(*args, **kwargs), lambda value: isinstance(value, Array), arrays)
    return [Result(array.node) for array in arrays], result_treedef


@overload
def jit(function: Callable[..., Any], /, **settings: Any) -> Jitted: ...
@overload
def jit(**settings: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
    """Decorate a function written on `ggml_py.array`.

    The settings are `device`, `precision`, `host`, `threads`, `kernels`, `rewrites`, `skip_passes` and `print_passes`.
    """
    return functools.partial(jit, **settings) if function is None else Jitted(function, settings)
