"""Rows that lie in a file as they do in memory."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import Run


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
