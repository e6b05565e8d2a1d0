"""Where dispatches must wait for those before them. It follows from their buffers alone, so it holds at any size."""

from collections.abc import Iterator, Sequence

from ggml_py.compiler.plan import Dispatch, Loop
from ggml_py.compiler.views import Buffer
from ggml_py.ir.sizes import hint

# A result that is made early takes memory for longer, and a large one occupies the device by itself.
_FURTHEST_MOVE, _LARGEST_MOVED = 4, 1 << 21  # barriers, and elements


def with_fewest_barriers(dispatches: Sequence[Dispatch]) -> Iterator[Dispatch]:
    """Each moves up to the first barrier that it needs, so that independent branches share theirs.

    Thin attention also writes a cache that it lists as read. That is safe, since nothing else in a plan reads it.
    """
    groups: list[list[Dispatch]] = []
    last_read: dict[Buffer, int] = {}
    last_written: dict[Buffer, int] = {}
    first_open = 0
    for dispatch in dispatches:
        sources, result = [view.buffer for view in dispatch.reads], dispatch.write.buffer
        awaited = max(last_read.get(result, -1), *(last_written.get(each, -1) for each in (result, *sources)))
        reach = _FURTHEST_MOVE if hint(result.size) <= _LARGEST_MOVED else 1
        at = max(awaited + 1, len(groups) - reach, first_open)
        if type(dispatch.kernel) is Loop:  # which may write any of its buffers
            at, first_open = len(groups), len(groups) + 1
        if at == len(groups):
            groups.append([])
        groups[at].append(dispatch)
        last_written[result] = at
        last_read |= {each: max(at, last_read.get(each, at)) for each in sources}
    for number, group in enumerate(groups):
        yield from (each._replace(barrier=number > 0 and not at) for at, each in enumerate(group))


def buffers_between_barriers(dispatches: Sequence[Dispatch]) -> list[list[Buffer]]:
    """Those of one list are in use together, so they may not share memory."""
    groups: list[list[Buffer]] = []
    for dispatch in dispatches:
        buffers = [view.buffer for view in (*dispatch.reads, dispatch.write)]
        if type(dispatch.kernel) is Loop:
            groups += [buffers + each for each in buffers_between_barriers(dispatch.kernel.body)] or [buffers]
        elif dispatch.barrier or not groups:
            groups.append(buffers)
        else:
            groups[-1] += buffers
    return groups
