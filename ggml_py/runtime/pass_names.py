"""The passes that only gain speed, and so can be skipped."""

from collections.abc import Collection

from ggml_py.backends.ggml import passes as on_cpu
from ggml_py.backends.vulkan import passes as on_gpu
from ggml_py.compiler import patterns
from ggml_py.compiler.passes import FUSION
from ggml_py.errors import InvalidArgument, InvalidType

_PATTERNS = tuple(each.name for each in (*patterns.PASSES, *patterns.LATER_PASSES))
OPTIONAL_PASSES = (*_PATTERNS, *on_cpu.OPTIONAL, *on_gpu.OPTIONAL, FUSION)  # in the order in which they run
REWRITES = frozenset({*_PATTERNS, "joined_projections", FUSION})  # what `rewrites=False` skips


def skipped_passes(names: Collection[str], *, rewrites: bool) -> frozenset[str]:
    if not isinstance(names, (list, tuple, set, frozenset)):
        raise InvalidType(f"skip_passes must be a list of names, not {names!r}")
    if unknown := [name for name in names if name not in OPTIONAL_PASSES]:
        raise InvalidArgument(f"no pass called {unknown[0]!r} can be skipped; these can: {', '.join(OPTIONAL_PASSES)}")
    return frozenset(names) if rewrites else REWRITES.union(names)
