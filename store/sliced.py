"""Arrays that are read by slicing: HDF5 datasets, Zarr and Dask arrays, and odd memory maps."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.core.subspace.pieces import PIECE_VALUES, Pieces, sampled_places, spans
from eigenstream.store.arrays import tensor_of

_LARGEST_CHUNKS = 16 * PIECE_VALUES  # that are read whole, so that none is decoded twice


def is_sliced(given: Any) -> bool:
    """Whether this is an array of real rows that could not be used without a copy of them all."""
    if not (hasattr(given, "__getitem__") and isinstance(getattr(given, "dtype", None), np.dtype)):
        return False
    if len(given.shape) < 2 or given.dtype.kind not in "biuf" or 0 in given.shape:
        return False
    if not isinstance(given, np.ndarray):
        return True
    foreign = not given.dtype.isnative or given.itemsize > 8 or min(given.strides) < 0
    unpacked = not given.flags.c_contiguous and (given.ndim > 2 or isinstance(given, np.memmap))
    return foreign or unpacked


class SlicedRows(Pieces):
    def __init__(self, array: Any) -> None:
        if any(math.isnan(size) for size in array.shape):
            raise InputError("the array's shape is unknown: call its compute_chunk_sizes() first")
        self._array, self.shape = array, tuple(map(int, array.shape))
        self.dtype = tensor_of(np.empty(1, array.dtype)).dtype
        # Kept as they go by, since reading one row again would compute or decode a whole chunk.
        self._places, self._sampled = sampled_places(len(self)).tolist(), dict[int, bytes]()

    def __getitem__(self, span: slice) -> Tensor:
        """From the smallest box that holds them."""
        start, stop, _ = span.indices(len(self))
        first, last = (np.unravel_index(row, self.shape[:-1]) for row in (start, stop - 1))
        axis = next((i for i in range(len(first)) if first[i] != last[i]), len(first) - 1)
        box = self._array[(*map(int, first[:axis]), slice(int(first[axis]), int(last[axis]) + 1))]
        if np.ma.is_masked(box := np.asanyarray(box)):
            raise InputError(f"rows {start:,} to {stop - 1:,} hold masked values")
        rows = tensor_of(np.ascontiguousarray(box).reshape(-1, self.shape[-1]))
        rows = rows[start % math.prod(self.shape[axis + 1 : -1]) :][: stop - start]
        for place in (place for place in self._places if start <= place < stop):
            self._sampled[place] = rows[place - start].float().numpy().tobytes()
        return rows

    def sample(self) -> list[bytes]:
        return [self._sampled[place] for place in self._places]

    def spans(self) -> Iterator[slice]:
        """Runs along the first axis whose entries fit a piece, in whole chunks where those do."""
        shape, chunks = self.shape, getattr(self._array, "chunks", None)
        for axis in range(len(shape) - 1):
            values = math.prod(shape[axis + 1 :])
            chunk = int(np.max(chunks[axis])) if chunks else 1  # Dask lists every chunk's length
            if values <= (PIECE_VALUES if chunk == 1 else _LARGEST_CHUNKS):
                break
        chunk = min(chunk, max(_LARGEST_CHUNKS // values, 1))
        entries, each = chunk * max(PIECE_VALUES // values // chunk, 1), values // shape[-1]
        for run in spans(0, len(self), each * shape[axis]):
            yield from spans(run.start, run.stop, each * entries)
