"""Files of named arrays, and the choice of the one that holds the rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from eigenstream.core.errors import InputError
from eigenstream.store.arrays import tensor_of
from eigenstream.store.formats.base import (
    PickledError,
    RowFile,
    Selection,
    SequentialFile,
    Source,
    Table,
    Values,
    some,
)
from eigenstream.store.formats.columns import is_about_rows
from eigenstream.store.formats.limits import check_piece, check_width

UNNAMED = "values"  # the one array of a format that has no names


@dataclass
class Array(ABC):
    """One array in a file, not yet read."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fill_absent = False  # as a `Selection` has it

    @abstractmethod
    def blocks(self, lead: int, start: int) -> Iterator[NDArray[Any]]:
        """The array with its first `lead` axes as one, from `start` along that."""

    def check_expansion(self, limit: float | None) -> None:
        """Only a compressed array has anything to check."""
        return

    def rows(self) -> RowFile:
        return ArrayRows(self.path, *self.matrix, self.row_type, self)

    @property
    def matrix(self) -> tuple[int, int]:
        return math.prod(self.shape[:-1]), self.shape[-1]

    @property
    def lead_in(self) -> int:
        """As in a `RowFile`."""
        return self.matrix[0]

    @property
    def row_type(self) -> torch.dtype:
        return tensor_of(np.empty(0, self.dtype)).dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class ArrayRows(SequentialFile):
    array: Array

    @property
    def lead_in(self) -> int:
        return self.array.lead_in

    def blocks(self, start: int) -> Iterator[NDArray[Any]]:
        return self.array.blocks(len(self.array.shape) - 1, start)


class ArrayTable(Table):
    """Each array is a column, along its first axis."""

    def __init__(self, source: Source, arrays: Mapping[str, Array], noun: str = "array") -> None:
        super().__init__(source, list(arrays))
        self.arrays, self.noun = arrays, noun
        # What a partition is as long as: the rows, once they are chosen.
        self._length = max((array.shape[0] for array in arrays.values()), default=0)

    def rows(self, selection: Selection) -> RowFile:
        name = self._chosen(selection) if self.noun else UNNAMED
        array = self._plain(name)
        if array.dtype.kind not in "fiub":
            raise InputError(f"{self.path} holds {array.dtype} values, not real numbers")
        if len(array.shape) < 2 or array.shape[-1] == 0:
            remedy = "; join single vectors with np.stack" * (len(array.shape) < 2)
            raise InputError(
                f"{self.path} has shape {array.shape}, but rows need (..., width){remedy}"
            )
        check_width(self.path, array.shape[-1])
        array.check_expansion(selection.max_expansion)
        rows = array.rows()
        rows.description = f"{self.noun} {name!r}" if self.noun else ""
        rows.part, rows.axes = (name,) if self.noun else (), array.shape[:-1]
        self._length = rows.count
        return rows

    def _chosen(self, selection: Selection) -> str:
        path, noun, patterns = self.path, self.noun, selection.patterns
        names = [
            name
            for name, array in self.arrays.items()
            if len(array.shape) > 1 and name not in selection.beside
        ]
        if not names:
            held = f"; it holds {some(self.stored)}" if self.stored else ""
            remedy = "; join single vectors with torch.stack" * ("1" in self.stored)
            raise InputError(f"{path} has no {noun} with two or more axes{held}{remedy}")
        if patterns:
            found = [name for name in names if name in patterns]
            found = found or [n for n in names if any(fnmatchcase(n, p) for p in patterns)]
            problem = f"no {noun} of vectors named {patterns[0]!r}"
        elif selection.vectors in names:
            return selection.vectors
        else:
            kinds = {name: self.arrays[name].dtype.kind for name in names}
            found = [n for n, k in kinds.items() if k == "f" or not is_about_rows(n)]
            problem = f"no {noun} of vectors, but ids or labels"
        if len(found) == 1 >= len(patterns):
            return found[0]
        problem = f"more than one {noun}" if found else problem
        batches = len(names) > 1 and all(name.rpartition("/")[2].isdigit() for name in names)
        remedy = "join batches with torch.cat, or else pass" if batches else "pass"
        raise InputError(
            f"{path} has {problem}; {remedy} --column with one of {some(sorted(names))}"
        )

    def _plain(self, name: str) -> Array:
        if self.arrays[name].dtype.hasobject:
            raise PickledError(
                f"{self.path} is not a {self.path.suffix} file of numbers or text: it holds Python "
                "objects, which are never unpickled; save it after astype(str), or np.stack"
            )
        self.arrays[name].fill_absent = self.selection.fill_absent
        return self.arrays[name]

    def _count(self, name: str | None) -> int:
        return self._length if name is None else self.arrays[name].shape[0]

    def _values(self, name: str, start: int) -> Iterator[Values]:
        array = self._plain(name)
        check_piece(self.path, array.nbytes // max(array.shape[0], 1), "row")
        for block in array.blocks(1, start) if array.nbytes else ():
            try:
                block = np.char.decode(block) if block.dtype.kind == "S" else block
            except UnicodeDecodeError as error:
                raise InputError(f"{self.path} holds text that is not UTF-8") from error
            yield np.ma.masked_array(block.astype(block.dtype.newbyteorder("="), copy=False))


def sliced(
    array: Any, lead: int, start: int, values: int, chunks: Sequence[int] | None = None
) -> Iterator[NDArray[Any]]:
    """`Array.blocks` of anything that can be sliced, in whole chunks where `values` allows."""
    shape = array.shape
    axis = next((n for n in range(lead) if math.prod(shape[n + 1 :]) <= values), lead - 1)
    step = max(1, values // math.prod(shape[axis + 1 :]))
    step -= step % chunks[axis] if chunks and step > chunks[axis] else 0
    inner = math.prod(shape[axis + 1 : lead])
    passed, start = divmod(start, shape[axis] * inner)
    for outer in islice(product(*map(range, shape[:axis])), passed, None):
        low, skipped = divmod(start, inner)
        while low < shape[axis]:
            high = low - low % step + step
            block = np.asarray(array[(*outer, slice(low, high))])
            yield block.reshape(-1, *shape[lead:])[skipped:]
            low, start, skipped = high, 0, 0
