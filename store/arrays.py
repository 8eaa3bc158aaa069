"""Rows in .npy and .safetensors files, read in runs without mapping the file."""

import json
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from torch import Tensor

from eigenstream.core.errors import InputError

Run = tuple[int, int]  # rows from one index up to another


@dataclass(frozen=True)
class RawFile:
    """Rows stored one after another, in a type that torch reads as it is."""

    path: Path
    count: int
    width: int
    dtype: torch.dtype
    offset: int
    swapped: bool = False

    def read(self, runs: Sequence[Run], out: Tensor) -> None:
        raw = out if out.dtype == self.dtype else torch.empty(out.shape, dtype=self.dtype)
        octets, size = raw.view(-1).view(torch.uint8).numpy(), self.width * self.dtype.itemsize
        space = octets.data
        with self.path.open("rb", buffering=0) as file:
            descriptor = file.fileno()
            for start, stop in runs:
                wanted = (stop - start) * size
                if os.preadv(descriptor, [space[:wanted]], self.offset + start * size) < wanted:
                    raise InputError(f"{self.path} was cut short while it was being read")
                space = space[wanted:]
        if self.swapped:
            octets.view(f"u{self.dtype.itemsize}").byteswap(inplace=True)
        if raw is not out:
            out.copy_(raw)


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


def tensor_of(array: NDArray[Any]) -> Tensor:
    """A tensor of an array of real numbers, sharing its memory where torch can."""
    if not array.dtype.isnative or array.itemsize > 8 or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("=") if array.itemsize <= 8 else np.float64)
    # DLPack is torch's one way in that does not warn about a read-only array. Nothing writes to it.
    return torch.from_numpy(array) if array.flags.writeable else torch.from_dlpack(array)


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
    shape = _rows_and_width(path, array.shape)
    dtype = tensor_of(np.empty(0, array.dtype)).dtype
    if not array.flags.c_contiguous or array.itemsize > 8:
        return MappedFile(path, *shape, dtype)
    return RawFile(path, *shape, dtype, array.offset, swapped=not array.dtype.isnative)


def safetensors_header(start: bytes) -> dict[str, Any]:
    """The JSON header of a safetensors file that begins with these bytes."""
    header: dict[str, Any] = json.loads(start[8 : 8 + int.from_bytes(start[:8], "little")])
    return header


def open_safetensors(path: Path, column: str | None) -> RawFile:
    try:
        with safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
            name = choose(path, "tensor", [key for key in shapes if len(shapes[key]) > 1], column)
            dtype = file.get_slice(name)[:0].dtype
    except SafetensorError as error:
        raise InputError(f"{path} is truncated, or is not a safetensors file") from error
    if dtype.is_complex:
        raise InputError(f"{path} holds {dtype} values, not real numbers")
    with path.open("rb") as stream:
        size = stream.read(8)
        start = size + stream.read(int.from_bytes(size, "little"))
    offset = len(start) + safetensors_header(start)[name]["data_offsets"][0]
    return RawFile(path, *_rows_and_width(path, shapes[name]), dtype, offset)


def choose(path: Path, kind: str, names: Sequence[str], wanted: str | None) -> str:
    """The one tensor or column that holds the rows."""
    if wanted in names or (wanted is None and len(names) == 1):
        return wanted or names[0]
    if not names:
        raise InputError(f"{path} has no {kind} of numeric vectors")
    problem = f"no {kind} of vectors named {wanted!r}" if wanted else f"more than one {kind}"
    raise InputError(f"{path} has {problem}; pass --column with one of {', '.join(sorted(names))}")


def _rows_and_width(path: Path, shape: Sequence[int]) -> tuple[int, int]:
    if len(shape) < 2 or shape[-1] == 0:
        raise InputError(f"{path} has shape {tuple(shape)}, but rows need (..., width)")
    return math.prod(shape[:-1]), shape[-1]
