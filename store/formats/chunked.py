"""What HDF5 and Zarr share: arrays that a library decodes a chunk at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eigenstream.core.errors import InputError
from eigenstream.store.formats.array import Array, sliced
from eigenstream.store.formats.base import BLOCK_VALUES
from eigenstream.store.formats.limits import check_piece

_BAND_BYTES = 1 << 28  # past which a band of chunks is read in parts, and so decoded again


@dataclass
class ChunkedArray(Array):
    name: str
    chunks: tuple[int, ...]

    @property
    def lead_in(self) -> int:
        return self.chunks[0] * math.prod(self.shape[1:-1])

    def incomplete(self) -> InputError:
        array = f"{self.path}: {self.name!r}" if self.name else self.path
        return InputError(
            f"{array} lacks chunks, as after an interrupted write or copy; "
            "if they are meant to hold its fill value, pass --fill-absent"
        )

    def refuses_absent(self, fill: Any) -> bool:
        """A NaN in their place is found like any other."""
        return not self.fill_absent and not (self.dtype.kind == "f" and fill and np.isnan(fill))

    def bands(self, opened: Any, lead: int, start: int, least: int) -> Iterator[NDArray[Any]]:
        """Whole bands of chunks across the array, of `least` blocks' values or more."""
        itemsize = max(self.dtype.itemsize, 1)
        check_piece(self.path, math.prod(self.chunks) * itemsize, "chunk")
        tall = next((axis for axis in range(lead) if self.chunks[axis] > 1), lead - 1)
        band = self.chunks[tall] * math.prod(self.shape[tall + 1 :])
        most = max(_BAND_BYTES // itemsize, math.prod(self.chunks))
        return sliced(opened, lead, start, max(least * BLOCK_VALUES, min(band, most)), self.chunks)
