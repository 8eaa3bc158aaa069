"""Rows in a .npy file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.store.arrays import tensor_of
from eigenstream.store.formats.base import Run, rows_and_width
from eigenstream.store.formats.raw import RawFile


@dataclass(frozen=True)
class MappedFile:
    """A .npy file in Fortran order or extended precision, which NumPy gathers from a map."""

    path: Path
    count: int
    width: int
    dtype: torch.dtype

    def read(self, runs: Sequence[Run], out: Tensor) -> None:
        array, place = load_npy(self.path), 0
        if array.ndim > 2:
            index = np.concatenate([np.arange(*run) for run in runs])
            out.copy_(tensor_of(array[np.unravel_index(index, array.shape[:-1])]))
            return
        for start, stop in runs:
            out[place : place + stop - start] = tensor_of(np.array(array[start:stop]))
            place += stop - start


def load_npy(path: Path) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    except (ValueError, EOFError, TokenError, SyntaxError) as error:
        cause = "truncated" if "mmap length" in str(error) else "not a .npy file of numbers"
        raise InputError(f"{path} is {cause}") from error
    return array


def open_npy(path: Path) -> RawFile | MappedFile:
    array: Any = load_npy(path)
    if array.dtype.kind not in "fiub":
        raise InputError(f"{path} holds {array.dtype} values, not real numbers")
    shape = rows_and_width(path, array.shape)
    dtype = tensor_of(np.empty(0, array.dtype)).dtype
    if not array.flags.c_contiguous or array.itemsize > 8:
        return MappedFile(path, *shape, dtype)
    return RawFile(path, *shape, dtype, array.offset, swapped=not array.dtype.isnative)
