"""Arrays whose values lie uncompressed at a known place in a file, or in a member of a zip file."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.store.arrays import tensor_of
from eigenstream.store.bus_errors import watch
from eigenstream.store.formats.array import Array, sliced
from eigenstream.store.formats.base import BLOCK_VALUES, RowFile, Run, decoding
from eigenstream.store.formats.limits import check_expansion
from eigenstream.store.formats.raw import RawFile
from eigenstream.store.locations import cut_short, local_copy, reading


@dataclass
class LaidArray(Array):
    """`strides`, in bytes, are those of an array that is not in C order."""

    offset: int
    strides: tuple[int, ...] | None = None
    member: str | None = None  # of a zip file, which `offset` then counts from
    narrow: torch.dtype | None = None  # a float that NumPy lacks, for which `dtype` stands
    checksums: tuple[int, int] | None = None  # as a `RawFile` has

    @property
    def row_type(self) -> torch.dtype:
        return self.narrow or super().row_type

    @property
    def span(self) -> int:
        """The bytes from the first value to the end of the last."""
        if self.strides is None or not self.nbytes:
            return self.nbytes
        steps = zip(self.shape, self.strides, strict=True)
        return sum((length - 1) * stride for length, stride in steps) + self.dtype.itemsize

    def check_expansion(self, limit: float | None) -> None:
        check_expansion(self.path, self.nbytes, limit)

    def rows(self) -> RowFile:
        if self.member:
            return super().rows()
        facts = self.path, *self.matrix, self.row_type
        if self.strides or self.dtype.itemsize > 8:
            return MappedFile(*facts, self)
        return RawFile(*facts, self.offset, not self.dtype.isnative, self.checksums)

    def blocks(self, lead: int, start: int) -> Iterator[NDArray[Any]]:
        if self.strides:
            with self.mapped() as array:
                yield from map(self.widened, sliced(array, lead, start, BLOCK_VALUES))
            return
        count, size = math.prod(self.shape[:lead]), math.prod(self.shape[lead:])
        step = max(1, BLOCK_VALUES // size)
        with self._opened() as file:
            file.seek(self.offset + start * size * self.dtype.itemsize)
            for first in range(start, count, step):
                wanted = min(step, count - first) * size * self.dtype.itemsize
                if len(data := file.read(wanted)) < wanted:
                    raise cut_short(self.path)
                yield self.widened(np.frombuffer(data, self.dtype).reshape(-1, *self.shape[lead:]))

    def widened(self, block: NDArray[Any]) -> NDArray[Any]:
        return tensor_of(block).view(self.narrow).float().numpy() if self.narrow else block

    @contextmanager
    def mapped(self) -> Iterator[NDArray[Any]]:
        """A zip file's member is first unpacked to a temporary file."""
        with ExitStack() as stack:
            source: Path | IO[bytes]
            if self.member:
                source = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(stack.enter_context(self._opened()), source)
                source.flush()
            else:
                watch(source := local_copy(self.path))
            try:
                octets = np.memmap(source, np.uint8, "r", self.offset, self.span)
            except ValueError as error:
                raise cut_short(self.path) from error
            yield np.ndarray(self.shape, self.dtype, octets, strides=self.strides)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        with reading(self.path) as file:
            if self.member is None:
                yield file
                return
            with decoding(self.path, "a zip file"), zipfile.ZipFile(file).open(self.member) as own:
                yield own


@dataclass
class MappedFile(RowFile):
    """Rows in Fortran order or extended precision, which NumPy gathers from a map."""

    array: LaidArray

    @property
    def seekable(self) -> bool:
        return True

    def fill(self, runs: Sequence[Run], out: Tensor) -> None:
        with self.array.mapped() as array:
            if array.ndim > 2:
                index = np.concatenate([np.arange(*run) for run in runs])
                parts = [array[np.unravel_index(index, array.shape[:-1])]]
            else:
                parts = [array[start:stop] for start, stop in runs]
            for part, own in zip(parts, out.split([len(part) for part in parts]), strict=True):
                own.copy_(tensor_of(self.array.widened(np.array(part))))


def of_tensor(path: Path, shape: Sequence[int], dtype: torch.dtype, offset: int) -> LaidArray:
    try:
        kind, narrow = torch.empty(0, dtype=dtype).numpy().dtype, None
    except TypeError:
        if not dtype.is_floating_point:
            raise InputError(f"{path} holds {dtype} values, not real numbers") from None
        kind, narrow = np.dtype(f"i{dtype.itemsize}"), dtype
    return LaidArray(path, tuple(shape) or (1,), kind, offset, narrow=narrow)


def member_offset(file: IO[bytes], member: zipfile.ZipInfo) -> int:
    """Where a zip member's bytes begin: past a header that ends with two lengths."""
    file.seek(member.header_offset + 26)
    return member.header_offset + 30 + int(np.frombuffer(file.read(4), "<u2").sum())
