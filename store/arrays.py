"""Arrays as tensors."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def tensor_of(array: NDArray[Any]) -> Tensor:
    """A tensor of an array of real numbers, sharing its memory where torch can."""
    if not array.dtype.isnative or array.itemsize > 8 or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("=") if array.itemsize <= 8 else np.float64)
    # DLPack is torch's one way in that does not warn about a read-only array. Nothing writes to it.
    return torch.from_numpy(array) if array.flags.writeable else torch.from_dlpack(array)
