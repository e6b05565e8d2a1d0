"""Flash attention on cooperative matrices: the scores of one block of keys at a time, never written to memory."""

import functools
import math

from ggml_py.backends.vulkan import transcendental as real
from ggml_py.backends.vulkan.attention_tilings import AttentionTiling
from ggml_py.backends.vulkan.attention_workgroups import ScoresInRegisters, ScoresInSharedMemory, Workgroup
from ggml_py.backends.vulkan.epilogue import Epilogue, any_of
from ggml_py.backends.vulkan.kernel import Kernel
from ggml_py.backends.vulkan.masks import Bias, FlashMask
from ggml_py.backends.vulkan.spirv import Variable
from ggml_py.backends.vulkan.storage import FLOAT16
from ggml_py.backends.vulkan.values import F32, Value
from ggml_py.compiler.checks import Fault
from ggml_py.compiler.precision import LARGEST_WATCHED
from ggml_py.compiler.views import View
from ggml_py.ir.sizes import product

_LARGEST_SHORT_PEAK = 2.0**20  # its own weight is 2 to the power of its rounding error


def attend(
    kernel: Kernel,
    epilogue: Epilogue,
    blocks: AttentionTiling,
    q: View,
    k: View,
    v: View,
    mask: FlashMask,
    scale: float,
    zero_nan: bool,
    is_watched: bool,
) -> None:
    """The operands have the result's batch axes."""
    group = (ScoresInRegisters if blocks.in_registers else ScoresInSharedMemory)(kernel, blocks, q, k, v, mask, scale)
    with kernel.when(group.block.batch < kernel.size(product(q.shape[:-2]))):
        first_block, stop = group.block.keys_seen(blocks.keys)
        last_block = (stop - 1).at_least(0) // blocks.keys * blocks.keys
        group.start(first_block.at_most(last_block))
        # In half arithmetic, scaling a score and taking its exponential are one instruction each.
        is_short = blocks.arithmetic == "half" and 2**-20 < scale < 2**20 and not isinstance(mask, Bias)
        softmaxes = [_Softmax(kernel, group, scale * math.log2(math.e) if is_short else None) for _ in group.rows]
        lowest = Variable(kernel.constant(0, F32))
        for first_key in kernel.loop(first_block, stop, blocks.keys, unroll=False):
            upcoming = group.fetch((first_key + blocks.keys).at_most(last_block))
            scores = group.scores()
            if not q.dtype == k.dtype == FLOAT16:  # they may have overflowed on their way
                lowest.set(functools.reduce(Value.at_most, (each for row in scores for each in row), lowest.get()))
            scores = group.masked(scores if is_short else [[each * scale for each in row] for row in scores], first_key)
            group.add_values(*zip(*map(_Softmax.weigh, softmaxes, scores)))
            group.keep(upcoming)

        kernel.fail(~real.is_finite(lowest.get()), Fault.RANGE)
        peaks = [each.peak.get() for each in softmaxes]
        if is_watched:
            limit = LARGEST_WATCHED * (math.log2(math.e) if is_short else 1)
            kernel.fail(functools.reduce(Value.at_least, map(abs, peaks)) > limit, Fault.RANGE)
        elif is_short:
            huge = [(abs(peak) > _LARGEST_SHORT_PEAK) & real.is_finite(peak) for peak in peaks]
            kernel.fail(any_of(huge), Fault.RANGE)
        group.finish(epilogue, peaks, [group.across(each.total.get(), Value.__add__) for each in softmaxes], zero_nan)


class _Softmax:
    """A thread's share of one query's running softmax. With a `factor`, its scores come unscaled, and go to base 2."""

    def __init__(self, kernel: Kernel, group: Workgroup, factor: float | None) -> None:
        self._group, self._factor = group, factor
        self.peak, self.total = (Variable(kernel.constant(start, F32)) for start in (-math.inf, 0))

    def weigh(self, scores: list[Value]) -> tuple[Value, list[Value]]:
        """What brings the sums so far to the new peak, and these scores' weights."""
        highest = self._group.across(functools.reduce(Value.at_least, scores), Value.at_least)
        peak = self.peak.get().at_least((highest * self._factor).exactly() if self._factor else highest)
        shift = peak.equals(-math.inf).select(0, peak)
        if self._factor:
            weights = [score.call("Fma", self._factor, -shift).call("Exp2") for score in scores]
            decay = (self.peak.get() - shift).call("Exp2")
        else:
            weights, decay = [self._group.weight(score - shift) for score in scores], real.exp(self.peak.get() - shift)
        self.peak.set(peak)
        self.total.set(sum(weights, self.total.get() * decay))
        return decay, weights
