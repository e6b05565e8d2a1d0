"""A decoder's session, with sampling added to its graph."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from ggml_py import array as xp
from ggml_py.array import Array
from ggml_py.errors import Unsupported, blamed
from ggml_py.generation import sampling
from ggml_py.generation.layout import layout_of
from ggml_py.onnx.extension import Addition, extended
from ggml_py.onnx.graph import Model
from ggml_py.onnx.session import InferenceSession
from ggml_py.onnx.value_types import TensorType

SETTINGS, NOISE, RANKS, SEEN, REJECTED, WEIGHTS, TOKEN, REDRAWN, VOCABULARY = (
    f"sampling.{name}"
    for name in ("settings", "noise", "ranks", "seen", "rejected", "weights", "token", "redrawn", "vocabulary")
)
_FLOAT, _INTEGER = np.dtype(np.float32), np.dtype(np.int64)
_INPUTS = {
    SETTINGS: TensorType(_FLOAT, (4,)),
    NOISE: TensorType(_FLOAT, (None, None, None)),
    RANKS: TensorType(_FLOAT, (None,)),
    SEEN: TensorType(_INTEGER, (None, None)),
    REJECTED: TensorType(_INTEGER, (None, 1)),
    WEIGHTS: TensorType(_FLOAT, (None, None)),
}


class DecoderSession(InferenceSession):
    """Its further outputs are the next token, and the sizes that the file leaves open."""

    def _load(self, source: Any, weights: str | None, external_data: Path | None, *, coarse: bool = True) -> Model:
        model = super()._load(source, weights, external_data, coarse=coarse)
        try:
            self.layout = layout = layout_of(model)
        except Unsupported as error:
            raise blamed(repr(str(source)), error) from None
        additions = [
            Addition(sampling.next_token, [layout.logits.value, SETTINGS, NOISE, RANKS, SEEN], [TOKEN, WEIGHTS]),
            Addition(sampling.redraw, [WEIGHTS, SETTINGS, NOISE, REJECTED], [REDRAWN]),
            Addition(_last_size, [layout.logits.value], [VOCABULARY]),
            *(Addition(_last_size, [each.value], [size_output(name)]) for name, each in layout.head_sizes.items()),
        ]
        model = extended(model, _INPUTS, additions)
        # A run for a size, or for a second draw, is fed only what it reads.
        return dataclasses.replace(model, defaults=frozenset(port.value for port in model.inputs.values()))


def size_output(axis: object) -> str:
    return f"size.{axis}"


def _last_size(x: Array) -> Array:
    return xp.asarray([int(x.shape[-1])])
