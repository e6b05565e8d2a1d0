"""Where dispatches must wait for those before them. It follows from their buffers alone, so it holds at any size."""

from collections.abc import Iterator, Sequence

from ggml_py.compiler.plan import Dispatch, Loop
from ggml_py.compiler.views import Buffer


def with_fewest_barriers(dispatches: Sequence[Dispatch]) -> Iterator[Dispatch]:
    read: set[Buffer] = set()
    written: set[Buffer] = set()
    for dispatch in dispatches:
        sources, result = {view.buffer for view in dispatch.reads}, dispatch.write.buffer
        conflicts = result in read or result in written or not written.isdisjoint(sources)
        if conflicts:
            read, written = set(), set()
        read |= sources
        written.add(result)
        yield dispatch._replace(barrier=conflicts)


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
