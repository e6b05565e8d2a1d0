"""From a program's descriptors to primitives for today's sizes. A kernel serves one shape, so recent ones are kept."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ggml_py.backends.onednn import matmul, signals
from ggml_py.backends.onednn.layouts import Layout
from ggml_py.backends.onednn.library import Unimplemented
from ggml_py.backends.onednn.packing import Packer
from ggml_py.backends.onednn.primitives import Descriptor, Engine, Made, Primitive
from ggml_py.ir.sizes import Size, hint
from ggml_py.ir.values import substitute

MOST_REMEMBERED = 80_000  # kilobytes of primitives

Shared = TypeVar("Shared")
Maker = Callable[[tuple[int, ...]], Made]


class Recent:
    """The primitives that an execution context's programs used last."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Made] = OrderedDict()
        self._kilobytes = 0

    def get(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if key not in self._entries:
            self._entries[key] = make()
            self._kilobytes += self._entries[key][0].kilobytes
        self._entries.move_to_end(key)
        made = self._entries[key]
        while self._kilobytes > MOST_REMEMBERED:
            _, (oldest, _) = self._entries.popitem(last=False)
            self._kilobytes -= oldest.kilobytes
        return made


class Makers:
    """For each descriptor of a program, what gives its primitive for the values of its symbols."""

    def __init__(self, engine: Engine, packer: Packer, recent: Recent) -> None:
        self.engine, self.packer, self._recent = engine, packer, recent
        self._shared: dict[Hashable, Any] = {}

    def shared(self, key: Hashable, candidate: Shared) -> Shared:
        """The first that the program offered for this key."""
        return self._shared.setdefault(key, candidate)  # type: ignore[no-any-return]

    def find(self, descriptor: Descriptor, symbols: tuple[Size, ...], *, packs: bool = False) -> Maker | None:
        """None if oneDNN has no kernel for it at today's sizes."""
        if not all(each.nests() for each in descriptor.arguments if isinstance(each, Layout)):
            return None
        engine, packer, recent, name = self.engine, self.packer, self._recent, object()

        def make_part(part: Descriptor) -> Made:
            return recent.get((engine, part), functools.partial(packer.primitive, engine, part))

        def new(sizes: tuple[int, ...]) -> Made:
            concrete = Descriptor(*substitute(descriptor, dict(zip(symbols, sizes)).__getitem__))
            if packs and symbols and signals.is_long(concrete):
                return signals.in_stretches(concrete, make_part)
            if packs and matmul.is_uneven(concrete):
                return matmul.in_two_parts(concrete, make_part)
            return packer.primitive(engine, concrete) if packs else (Primitive(engine, concrete), None)

        def make(sizes: tuple[int, ...]) -> Made:
            return recent.get((name, sizes), functools.partial(new, sizes))

        shared = self.shared((descriptor, symbols), make)
        try:
            return shared if shared(tuple(map(hint, symbols)))[0].is_fast else None
        except Unimplemented:
            return None
