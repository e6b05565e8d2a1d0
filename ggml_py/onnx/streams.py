"""A session's streams of random numbers: one for each node that draws, which goes on from run to run."""

import numpy as np
from numpy.random import RandomState


class RandomStreams:
    """`RandomState`, because numpy promises never to change its streams."""

    def __init__(self, seeds: np.random.SeedSequence) -> None:
        self._seeds = seeds
        self._by_node: dict[int, RandomState] = {}
        self.origins: dict[RandomState, tuple[int, float | None]] = {}

    def of(self, node: int, seed: float | None) -> RandomState:
        """Streams without a seed of their own get the session's children, in the order in which they are asked for."""
        if node not in self._by_node:
            if seed is None:
                stream = RandomState(self._seeds.spawn(1)[0].generate_state(4))
            else:
                stream = RandomState(
                    int(seed) % 2**32 if float(seed).is_integer() else np.float32(seed).view(np.uint32)
                )
            self._by_node[node], self.origins[stream] = stream, (node, seed)
        return self._by_node[node]
