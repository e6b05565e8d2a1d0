"""Named rewrites. Those that only gain speed can be skipped one by one, to find the one behind a wrong result."""

import functools
import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ggml_py.compiler.rewriting import Rule, in_step, rewrite
from ggml_py.ir.node import Node
from ggml_py.ir.printing import graph_text

FUSION = "fusion"  # no rewrite, but it is skipped like one


class Pass(NamedTuple):
    name: str
    rule: Rule


class PassRunner(NamedTuple):
    skipped: Collection[str] = ()
    prints: bool = False

    def run(
        self, passes: Sequence[Pass], outputs: Sequence[Node], frozen: Collection[Node], *, in_steps: bool = False
    ) -> list[Node]:
        """In one walk, which tries each pass on a node before it goes on to the node's readers.

        The steps of scans are left as they are, unless `in_steps`.
        """
        passes = [each for each in passes if each.name not in self.skipped]
        rules = [each.rule for each in passes]
        if self.prints:
            before = graph_text(outputs)
            for count, each in enumerate(passes, 1):
                after = graph_text(rewrite(outputs, rules[:count], frozen))
                self.show(f"after {each.name}", "unchanged" if after == before else after)
                before = after
        if rules and in_steps:
            rules = [*rules, functools.partial(in_step, rules)]
        return rewrite(outputs, rules, frozen) if rules else list(outputs)

    @staticmethod
    def show(title: str, text: str) -> None:
        print(f"=== {title}\n{text}", file=sys.stderr)
