"""Files from `torch.save`. Torch reads where each tensor lies, and runs none of a pickle's code."""

import pickle
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.store.formats.array import UNNAMED, ArrayTable
from eigenstream.store.formats.base import Source, decoding
from eigenstream.store.formats.laid import LaidArray, member_offset, of_tensor
from eigenstream.store.locations import reading

_AGAIN = "load it and save it again with torch.save"
_MAX_TENSORS = 4096


def open_pt(source: Source) -> ArrayTable:
    path = source.path
    with reading(path) as file, decoding(path, "a file from torch.save"):
        extents = _extents(path, file)
        file.seek(0)
        try:
            with warnings.catch_warnings(action="ignore"):
                saved = torch.load(file, map_location="meta", weights_only=True)
        except pickle.UnpicklingError as error:
            raise InputError(
                f"{path} holds objects other than tensors, whose code is never run; "
                "save one tensor, or a dict of them"
            ) from error
        if isinstance(saved, Mapping) and {"format", "streams"} <= saved.keys():
            raise InputError(f"{path} is an eigenstream state, not rows")
        arrays = {
            name: _array(path, tensor, extents) for name, tensor in _tensors(saved, "", set())
        }
    return ArrayTable(source, arrays, "" if isinstance(saved, Tensor) else "tensor")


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


def _tensors(saved: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(saved, Tensor):
        yield name or UNNAMED, saved
    elif isinstance(saved, Mapping | list | tuple) and id(saved) not in seen:
        seen.add(id(saved))  # a pickle may hold one list many times, or within itself
        for key, inner in saved.items() if isinstance(saved, Mapping) else enumerate(saved):
            yield from _tensors(inner, f"{name}/{key}" if name else str(key), seen)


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
