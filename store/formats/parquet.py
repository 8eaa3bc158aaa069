"""Rows in a Parquet vector column. They can be read only in order, a batch at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from torch import Tensor

from eigenstream.core.errors import InputError
from eigenstream.store.arrays import tensor_of
from eigenstream.store.formats.base import Run, choose

_BATCH_VALUES = 1 << 20  # decoded at a time: 4 MB of float32


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        # Buffered, so that one huge row group is never held whole.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is truncated or damaged, or is not a Parquet file") from error


def _is_vector(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(kind, lists) and (
        pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type)
    )


class ParquetFile:
    """One column of vectors, which can only be read in order."""

    def __init__(self, path: Path, column: str | None) -> None:
        self.path = path
        self.width, self.dtype = 0, torch.float32
        self._next, self._rest = 0, torch.empty(0)
        self._batches: Iterator[Tensor] | None = None
        with opened(path) as file:
            vectors = [field.name for field in file.schema_arrow if _is_vector(field.type)]
            self.column = choose(path, "column", vectors, column)
            self.count: int = file.metadata.num_rows
            if self.count:
                first = self.rows_of(next(file.iter_batches(1, columns=[self.column])), 0)
                self.width, self.dtype = first.shape[1], first.dtype

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None}

    def read(self, runs: Sequence[Run], out: Tensor) -> None:
        for start, stop in runs:
            if self._batches is None or start != self._next:
                self._batches, self._rest = self._rows_from(start), torch.empty(0)
            while start < stop:
                rows = self._rest if len(self._rest) else next(self._batches)
                taken = min(len(rows), stop - start)
                out[:taken], self._rest = rows[:taken], rows[taken:]
                out, start = out[taken:], start + taken
            self._next = stop
        if self._next == self.count:
            self._batches, self._rest = None, torch.empty(0)

    def batches(
        self, start: int = 0, columns: list[str] | None = None
    ) -> Iterator[tuple[int, Any]]:
        """Record batches from the row group that holds `start`, each with its first row's index."""
        with opened(self.path) as file:
            groups = range(file.num_row_groups)
            ends = np.cumsum([0, *(file.metadata.row_group(group).num_rows for group in groups)])
            skipped = int(np.searchsorted(ends, start, "right")) - 1
            row, size = int(ends[skipped]), max(16, _BATCH_VALUES // max(self.width, 1))
            for batch in file.iter_batches(size, groups[skipped:], columns, use_threads=False):
                yield row, batch
                row += len(batch)

    def rows_of(self, batch: Any, first: int) -> Tensor:
        """A batch's vectors. `first` is its first row's index, for messages."""
        vectors = batch.column(self.column)
        vectors = getattr(vectors, "storage", vectors)
        lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
        width = self.width or int(lengths[0])
        if (wrong := np.flatnonzero((lengths != width) | (lengths == 0))).size:
            length = lengths[wrong[0]]
            found = f"{length} numbers, not {width}" if length else "no vector"
            raise InputError(f"{self.path}: row {first + wrong[0]} has {found}")
        values = vectors.flatten()
        if values.null_count:
            row = first + pc.index(values.is_null(), True).as_py() // width
            raise InputError(f"{self.path}: row {row} has a missing number")
        return tensor_of(values.to_numpy()).view(len(batch), width)

    def _rows_from(self, start: int) -> Iterator[Tensor]:
        for first, batch in self.batches(start, [self.column]):
            if first + len(batch) > start:
                yield self.rows_of(batch, first)[max(start - first, 0) :]
