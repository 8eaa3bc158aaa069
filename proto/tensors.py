"""Tensors as raw bytes, with a checked shape and type."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.proto import service_pb2 as pb

_TYPES: dict[int, np.dtype[Any]] = {
    pb.Tensor.TYPE_FLOAT32: np.dtype("<f4"),
    pb.Tensor.TYPE_FLOAT64: np.dtype("<f8"),
}
_BITS, _EXPONENT = np.dtype("<i2"), 0x7F80  # of a bfloat16, which NumPy has no type for


def write(message: pb.Tensor, tensor: Tensor) -> None:
    """Fill a message in place, which saves protobuf a copy of the data."""
    message.shape.extend(tensor.shape)
    if tensor.dtype == torch.bfloat16:
        message.type, bits = pb.Tensor.TYPE_BFLOAT16, tensor.view(torch.int16).numpy(force=True)
        message.data = bits.astype(_BITS, copy=False).tobytes()
        return
    wide = tensor.dtype == torch.float64
    message.type = pb.Tensor.TYPE_FLOAT64 if wide else pb.Tensor.TYPE_FLOAT32
    message.data = tensor.numpy(force=True).astype(_TYPES[message.type], copy=False).tobytes()


def read(message: pb.Tensor, name: str, *shape: int | range, rough: bool = False) -> Tensor:
    """The finite tensor in a message, whose axes must have these lengths, or lengths in these.

    Only a `rough` one may be bfloat16.
    """
    found = tuple(message.shape)
    fits = (n in w if isinstance(w, range) else n == w for n, w in zip(found, shape, strict=True))
    if len(found) != len(shape) or not all(fits):
        wanted = (f"at most {w.stop - 1}" if isinstance(w, range) else str(w) for w in shape)
        raise InputError(f"{name} has shape {found[:8]}, not ({', '.join(wanted)})")
    rough &= message.type == pb.Tensor.TYPE_BFLOAT16
    if (dtype := _BITS if rough else _TYPES.get(message.type)) is None:
        raise InputError(f"{name} is neither float32 nor float64")
    data, length = message.data, math.prod(found) * dtype.itemsize
    if len(data) != length:
        raise InputError(f"{name} has {len(data):,} bytes, where its shape needs {length:,}")
    values = np.frombuffer(data, dtype).reshape(found)
    if not (values & _EXPONENT != _EXPONENT if rough else np.isfinite(values)).all():
        raise InputError(f"{name} holds NaN or infinity")
    tensor = torch.from_dlpack(values)  # shares the bytes, which nothing may write to
    return tensor.view(torch.bfloat16) if rough else tensor


def write_symmetric(message: pb.Tensor, matrix: Tensor) -> None:
    lower = np.tri(len(matrix), dtype=bool)
    write(message, torch.from_numpy(matrix.numpy(force=True)[lower]))


def read_symmetric(message: pb.Tensor, name: str, width: int) -> Tensor:
    packed = read(message, name, width * (width + 1) // 2).numpy()
    lower, matrix = np.tri(width, dtype=bool), np.empty((width, width))
    matrix[lower] = matrix.T[lower] = packed
    return torch.from_numpy(matrix)
