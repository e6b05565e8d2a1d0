"""Kernels that deal their work out to the threads themselves."""

from collections.abc import Sequence

from ggml_py.backends.calls import Calls, Prepare, SideBySide
from ggml_py.backends.onednn.engine import Engine


class DealtKernel:
    """Layers that differ only in their addresses share one, which deals once for each shape."""

    def deal(self, engine: Engine, sizes: tuple[int, ...]) -> SideBySide:
        raise NotImplementedError

    def bind(self, engine: Engine, _: Sequence[int]) -> Prepare:
        def prepare(addresses: Sequence[int], sizes: tuple[int, ...]) -> Calls:
            dealt_for, dealt = engine.state.get(self, (None, None))
            if dealt_for != sizes:
                _, dealt = engine.state[self] = sizes, self.deal(engine, sizes)
            return dealt.at(addresses)

        return prepare
