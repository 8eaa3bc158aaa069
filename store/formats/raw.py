"""Rows that lie in a file as they do in memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from eigenstream.store.formats.base import RowFile, Run
from eigenstream.store.locations import read_ranges


@dataclass
class RawFile(RowFile):
    """Rows stored one after another, in a type that torch reads as it is."""

    offset: int
    swapped: bool = False

    @property
    def seekable(self) -> bool:
        return True

    def fill(self, runs: Sequence[Run], out: Tensor) -> None:
        raw = out if out.dtype == self.dtype else torch.empty(out.shape, dtype=self.dtype)
        octets, size = raw.view(-1).view(torch.uint8).numpy(), self.width * self.dtype.itemsize
        ranges = [(self.offset + start * size, (stop - start) * size) for start, stop in runs]
        read_ranges(self.path, ranges, octets.data)
        if self.swapped:
            octets.view(f"u{self.dtype.itemsize}").byteswap(inplace=True)
        if raw is not out:
            out.copy_(raw)
