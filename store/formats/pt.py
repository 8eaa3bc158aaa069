"""Files from `torch.save`. Torch reads where each tensor lies, and runs none of a pickle's code."""

import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.store.formats.array import UNNAMED, Array, ArrayTable
from eigenstream.store.formats.base import BLOCK_VALUES, Source, decoding
from eigenstream.store.formats.laid import LaidArray, member_offset, of_tensor
from eigenstream.store.locations import reading

_PLAIN = str | int | float | None
_AGAIN = "load it and save it again with torch.save"
_KIND = "a file from torch.save"
_MAX_TENSORS = 4096
_MAX_LISTS = 64  # beside each other. More are a matrix or records, and no columns.


@dataclass
class _Listed(Array):
    """A list of numbers or text, such as ids. It lies in the pickle, which is loaded to read it."""

    name: str

    def blocks(self, lead: int, start: int) -> Iterator[NDArray[Any]]:
        values = dict(_entries(_loaded(self.path)[0], "", set()))[self.name]
        step = max(1, 4 * BLOCK_VALUES // self.dtype.itemsize)
        for first in range(start, len(values), step):
            yield np.array(values[first : first + step], self.dtype)


def open_pt(source: Source) -> ArrayTable:
    path = source.path
    saved, extents = _loaded(path)
    if isinstance(saved, Mapping) and {"format", "streams"} <= saved.keys():
        raise InputError(f"{path} is an eigenstream state, not rows")
    with decoding(path, _KIND):
        arrays: dict[str, Array] = {
            name: _array(path, entry, extents)
            if isinstance(entry, Tensor)
            else _Listed(path, (len(entry),), _type_of(entry), name)
            for name, entry in _entries(saved, "", set())
        }
    return ArrayTable(source, arrays, "" if isinstance(saved, Tensor) else "tensor")


def _loaded(path: Path) -> tuple[Any, dict[int, int]]:
    """What was saved, with no tensor's values, and the archive's `_extents`."""
    with reading(path) as file, decoding(path, _KIND):
        extents = _extents(path, file)
        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                return torch.load(file, map_location="meta", weights_only=True), extents
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{path} holds objects other than tensors, whose code is never run; "
                "save one tensor, or a dict of them"
            ) from error


def _extents(path: Path, file: BinaryIO) -> dict[int, int]:
    """The size of each member of the archive, by where it starts."""
    if file.read(1) == pickle.PROTO:
        raise InputError(f"{path} is a plain pickle, or from before torch 1.6; {_AGAIN}")
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        if any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise InputError(f"{path} is compressed, or is a TorchScript program; {_AGAIN}")
        if len(members) > _MAX_TENSORS:
            raise InputError(f"{path} holds over {_MAX_TENSORS:,} tensors; save them as one")
        orders = (archive.read(m) for m in members if m.filename.endswith("/byteorder"))
        if b"big" in orders:
            raise InputError(f"{path} is from a big-endian machine; {_AGAIN}")
    return {member_offset(file, member): member.file_size for member in members}


def _entries(
    saved: Any, name: str, seen: set[int], lists: bool = True
) -> Iterator[tuple[str, Any]]:
    """The tensors, and the lists of plain values."""
    if isinstance(saved, Tensor):
        yield name or UNNAMED, saved
    elif isinstance(saved, Mapping | list | tuple) and saved and id(saved) not in seen:
        seen.add(id(saved))  # a pickle may hold one list many times, or within itself
        if isinstance(saved, Mapping) or not all(isinstance(x, _PLAIN) for x in saved):
            lists &= len(saved) <= _MAX_LISTS
            for key, inner in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
                yield from _entries(inner, f"{name}/{key}" if name else str(key), seen, lists)
        elif lists:
            yield name or UNNAMED, saved


def _type_of(values: Sequence[Any]) -> np.dtype[Any]:
    """Text, unless NumPy holds them all as numbers with no digit lost."""
    kinds = set(map(type, values))
    if kinds <= {int, bool} and max(map(abs, values)) < 2**63:
        return np.dtype(np.int64)
    if float in kinds and str not in kinds:
        return np.dtype(np.float64)
    return np.dtype(f"U{max(1, *(len(str(value)) for value in values))}")


def _array(path: Path, tensor: Tensor, extents: Mapping[int, int]) -> LaidArray:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise InputError(f"{path} holds a sparse or nested tensor; save a dense one")
    start = tensor.untyped_storage()._checkpoint_offset or 0
    skipped = int(tensor.storage_offset()) * tensor.itemsize
    array = of_tensor(path, tensor.shape, tensor.dtype, start + skipped)
    if not tensor.is_contiguous():
        array = replace(array, strides=tuple(step * tensor.itemsize for step in tensor.stride()))
    if array.span and skipped + array.span > extents.get(start, 0):
        raise InputError(f"{path} is damaged, or was zipped anew; {_AGAIN}")
    return array
