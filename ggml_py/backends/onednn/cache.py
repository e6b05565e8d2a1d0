"""From a plan's descriptors to primitives for today's sizes. A primitive serves one shape, so recent ones are kept."""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass

from ggml_py.backends.onednn import gemm, images, matmul, signals
from ggml_py.backends.onednn.layouts import Layout
from ggml_py.backends.onednn.library import Library, Unimplemented
from ggml_py.backends.onednn.packing import LayoutsInUse, Packer
from ggml_py.backends.onednn.primitives import Descriptor, Made, Primitive, Runnable, Team
from ggml_py.backends.weights import WeightStore
from ggml_py.ir.sizes import Size, hint
from ggml_py.ir.values import substitute

MOST_REMEMBERED = 110_000  # kilobytes of primitives


@dataclass(frozen=True, eq=False)
class Family:
    """The primitives that one descriptor gives for all values of its sizes. Layers of one shape share it."""

    descriptor: Descriptor
    sizes: tuple[Size, ...]
    packs: bool  # whether it chooses the layout of its weights

    @functools.cached_property
    def is_for_images(self) -> bool:
        return self.packs and images.has_varying_image(self.descriptor)


class PrimitiveCache:
    """For one number of threads. All execution contexts share it, under the runtime's lock."""

    def __init__(self, library: Library, threads: int, store: WeightStore, layouts: LayoutsInUse) -> None:
        self.team = Team(library, threads)
        self.packer = Packer(self.team, store, layouts)
        self.first_sizes: weakref.WeakKeyDictionary[object, tuple[int, ...]] = weakref.WeakKeyDictionary()  # by kernel
        self._recent: OrderedDict[Hashable, Made] = OrderedDict()
        self._kilobytes = 0
        self._images: weakref.WeakKeyDictionary[Family, images.ImageConvolution] = weakref.WeakKeyDictionary()

    def get(self, family: Family, sizes: tuple[int, ...]) -> Made:
        if made := family.is_for_images and self._in_parts(family, sizes):
            return made
        # The reference is weak, since the family's sizes would keep a whole trace alive.
        return self._remembered((weakref.ref(family), sizes), lambda: self._new(family, sizes))

    def of(self, concrete: Descriptor) -> Runnable:
        """For one without weights, whose sizes are numbers."""
        return self._remembered(concrete, lambda: self._new(Family(concrete, (), False), ()))[0]

    def has_fast_kernel(self, family: Family) -> bool:
        """At the sizes that are being traced."""
        if not all(each.nests() for each in family.descriptor.arguments if isinstance(each, Layout)):
            return False
        try:
            return self.get(family, tuple(map(hint, family.sizes)))[0].is_fast
        except Unimplemented:
            return False

    def _new(self, family: Family, sizes: tuple[int, ...]) -> Made:
        value_of = dict(zip(family.sizes, sizes)).__getitem__
        concrete = substitute(family.descriptor, value_of) if sizes else family.descriptor
        if concrete.kind == gemm.KIND:
            return gemm.Gemm(self.team.library, concrete), None
        if not family.packs:
            return Primitive(self.team, concrete), None
        if family.sizes and signals.is_long(concrete):
            return signals.in_stretches(concrete, self._part)
        if matmul.is_uneven(concrete):
            return matmul.in_two_parts(concrete, self._part)
        return self.packer.primitive(concrete)

    def _in_parts(self, family: Family, sizes: tuple[int, ...]) -> Made | None:
        """The whole is not kept: it is quickly put together, and there are many sizes."""
        if family not in self._images:
            self._images[family] = images.ImageConvolution(family.descriptor, family.sizes, self.team.threads)

        with suppress(Unimplemented):
            if (made := self._images[family].in_parts(sizes, self._described_part)) and made[0].is_fast:
                return made
        return None

    def _described_part(self, key: Hashable, describe: Callable[[], Descriptor]) -> Made:
        return self._remembered(key, lambda: self.packer.primitive(describe()))

    def _part(self, descriptor: Descriptor) -> Made:
        return self._remembered(descriptor, functools.partial(self.packer.primitive, descriptor))

    def _remembered(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if (made := self._recent.get(key)) is None:
            made = self._recent[key] = make()
            self._kilobytes += made[0].kilobytes
        self._recent.move_to_end(key)
        while self._kilobytes > MOST_REMEMBERED:
            _, (oldest, _) = self._recent.popitem(last=False)
            self._kilobytes -= oldest.kilobytes
        return made
