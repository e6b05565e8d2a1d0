"""A quantised matrix as the operand of a kernel."""

from typing import NamedTuple

from ggml_py.backends.vulkan.file_blocks import FileBlocks
from ggml_py.backends.vulkan.ggml_blocks import GgmlBlocks
from ggml_py.backends.vulkan.kernel import Kernel
from ggml_py.backends.vulkan.pointwise import Place
from ggml_py.backends.vulkan.runs import PAIR_ORDERS, Run
from ggml_py.backends.vulkan.values import I32, Value
from ggml_py.compiler.views import View


class BlockMatrix(NamedTuple):
    blocks: FileBlocks | GgmlBlocks
    depth: int
    # As for a `Matrix` in split arithmetic, each [rows, 1]:
    scales: View | None = None
    biases: View | None = None

    @property
    def rows(self) -> int:
        return int(self.blocks.levels.shape[0])

    @property
    def along_depth(self) -> bool:
        return True

    @property
    def width(self) -> int:
        """The elements of the longest run."""
        return self.blocks.width

    @property
    def pair_order(self) -> tuple[int, ...]:
        """In which a run's `paired_words` gives each eight neighbours. It is empty if they have no such form."""
        return PAIR_ORDERS.get(self.blocks.bits, ()) if self.blocks.decodes_in_float16 else ()

    def of_row(self, kernel: Kernel, view: View, batch: Value, row: Value) -> Value:
        return kernel.read(view, kernel.dot([row], view.strides))[0]

    def fetch(self, kernel: Kernel, row: Value, first: Value, count: int) -> list[Value]:
        """Start a run's loads. Nothing waits for them until `decode`. `count` divides `width`, and `first`."""
        return self.blocks.fetch(kernel, row, first, count)

    def decode(self, fetched: list[Value], count: int) -> Run:
        return self.blocks.decode(fetched, count)

    def element(self, kernel: Kernel, row: Value, depth: Value) -> Value:
        return self.decode(self.fetch(kernel, row, depth, 1), 1).weights(kernel)[0]


def look_up(kernel: Kernel, place: Place, table: BlockMatrix, ids: View) -> list[Value]:
    """`ids` has the result's shape."""
    (row,) = kernel.read(ids, kernel.dot(place.coordinates, ids.strides))
    return [table.element(kernel, row.to(I32), kernel.value(place.coordinates[-1]))]
