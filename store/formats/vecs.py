"""The .fvecs and .bvecs files of nearest-neighbour benchmarks: each row follows its length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.store.formats.array import UNNAMED, Array, ArrayTable
from eigenstream.store.formats.base import RowFile, Run, Source
from eigenstream.store.formats.laid import LaidArray
from eigenstream.store.locations import reading

_LENGTH = np.dtype("<i4")


def open_vecs(source: Source) -> ArrayTable:
    path = source.path
    dtype = np.dtype("u1" if path.suffix.lower() == ".bvecs" else "<f4")
    with reading(path) as file:
        width, size = int.from_bytes(file.read(4), "little"), file.seek(0, 2)
    count, extra = divmod(size, record := _LENGTH.itemsize + width * dtype.itemsize)
    if extra or not width:
        raise InputError(f"{path} is truncated, or its rows are not all of width {width:,}")
    records = LaidArray(path, (count, record), np.dtype("u1"), 0)
    return ArrayTable(source, {UNNAMED: _Vectors(path, (count, width), dtype, records)}, noun="")


@dataclass
class _Vectors(Array):
    records: LaidArray

    def rows(self) -> RowFile:
        return _VectorRows(self.path, *self.matrix, self.row_type, self, self.records.rows())

    def blocks(self, lead: int, start: int) -> Iterator[NDArray[Any]]:
        return map(self.within, self.records.blocks(lead, start))

    def within(self, records: NDArray[Any]) -> NDArray[Any]:
        lengths, width = records[:, : _LENGTH.itemsize].view(_LENGTH), self.shape[1]
        if (lengths != width).any():
            raise InputError(f"{self.path} is damaged, or its rows are not all of width {width:,}")
        return records[:, _LENGTH.itemsize :].view(self.dtype)


@dataclass
class _VectorRows(RowFile):
    vectors: _Vectors
    records: RowFile

    @property
    def seekable(self) -> bool:
        return self.records.seekable

    def fill(self, runs: Sequence[Run], out: Tensor) -> None:
        records = torch.empty(len(out), self.records.width, dtype=torch.uint8)
        self.records.fill(runs, records)
        out.copy_(torch.from_numpy(self.vectors.within(records.numpy())))
