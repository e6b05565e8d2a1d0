"""The declared types of values. `str` spells each as ONNX Runtime does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ggml_py.onnx.dtypes import type_name

Axis: TypeAlias = int | str | None  # a size, or the name of one that varies, or nothing known


@dataclass(frozen=True)
class TensorType:
    dtype: np.dtype
    shape: tuple[Axis, ...] | None = None  # None: of any rank

    def __str__(self) -> str:
        return f"tensor({type_name(self.dtype)})"


@dataclass(frozen=True)
class SequenceType:
    element: ValueType | None

    def __str__(self) -> str:
        return f"seq({self.element})"


@dataclass(frozen=True)
class OptionalType:
    element: ValueType | None

    def __str__(self) -> str:
        return f"optional({self.element})"


@dataclass(frozen=True)
class MapType:
    key: np.dtype
    element: ValueType | None

    def __str__(self) -> str:
        return f"map({type_name(self.key)},{self.element})"


ValueType: TypeAlias = TensorType | SequenceType | OptionalType | MapType
