"""Arrays as tensors, and the header of a safetensors file."""

import json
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


def safetensors_header(start: bytes) -> dict[str, Any]:
    """The JSON header of a safetensors file that begins with these bytes."""
    header: dict[str, Any] = json.loads(start[8 : 8 + int.from_bytes(start[:8], "little")])
    return header
