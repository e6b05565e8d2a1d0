from typing import TypeAlias

import numpy as np


class DeviceArray:
    """A result that stays on the GPU. `np.asarray` fetches it."""

    shape: tuple[int, ...]
    dtype: np.dtype
    ndim: int


Tensor: TypeAlias = np.ndarray | DeviceArray
