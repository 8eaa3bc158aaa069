"""Rows that lie in a file as they do in memory."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import RowFile, Run
from eigenstream.store.locations import read_ranges


@dataclass
class RawFile(RowFile):
    """Rows stored one after another, in a type that torch reads as it is."""

    offset: int
    swapped: bool = False
    # A zip member's CRC-32 before and after its rows, checked whenever they are all read in order.
    checksums: tuple[int, int] | None = None
    _checked = (0, 0)  # rows so far, and their checksum

    @property
    def seekable(self) -> bool:
        return True

    def fill(self, runs: Sequence[Run], out: Tensor) -> None:
        raw = out if out.dtype == self.dtype else torch.empty(out.shape, dtype=self.dtype)
        octets, size = raw.view(-1).view(torch.uint8).numpy(), self.width * self.dtype.itemsize
        ranges = [(self.offset + start * size, (stop - start) * size) for start, stop in runs]
        read_ranges(self.path, ranges, octets.data)
        if self.checksums:
            self._check(runs, octets.data, *self.checksums)
        if self.swapped:
            octets.view(f"u{self.dtype.itemsize}").byteswap(inplace=True)
        if raw is not out:
            out.copy_(raw)

    def _check(self, runs: Sequence[Run], data: memoryview, first: int, last: int) -> None:
        row, checksum = self._checked if runs[0][0] else (0, first)
        if runs[0][0] == row and runs[-1][1] - row == sum(stop - start for start, stop in runs):
            self._checked = runs[-1][1], zlib.crc32(data, checksum)
            if self._checked[0] == self.count and self._checked[1] != last:
                raise InputError(f"{self.path} is damaged: its checksum does not match")
