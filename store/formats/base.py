"""What every format gives: a file's rows, and its other columns."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eigenstream.core.errors import EigenstreamError, InputError, first_line
from eigenstream.store.arrays import tensor_of
from eigenstream.store.locations import cut_short

Run = tuple[int, int]  # rows from one index up to another
Values = np.ma.MaskedArray[Any, Any]
BLOCK_VALUES = 1 << 20  # decoded at a time: 4 MB of float32
DERIVED = {b"eigenstream": b"transform"}  # marks what `transform` wrote, in a schema's metadata


@dataclass(frozen=True)
class Source:
    """A data file, with the columns that the names of its folders give each of its rows."""

    path: Path
    partitions: Mapping[str, str | None] = field(default_factory=dict)
    schema: Any = None  # pyarrow's, of the Delta table that it is a part of


@dataclass(frozen=True)
class Spelling:
    """What the user says of how CSV files are written."""

    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    quote: str | None = None  # empty, if nothing is quoted


class DoubtError(InputError):
    """A CSV file can be read in two ways, and a `Spelling` would settle which."""


class PickledError(InputError):
    """An array holds Python objects, which are never loaded."""


class HeaderDoubtError(DoubtError):
    """Its first line may be a header or a row."""


@dataclass(frozen=True)
class Selection:
    """Which part of each file is its rows."""

    column: str | tuple[str, ...] | None = None  # names, globs or ranges
    beside: tuple[str, ...] = ()  # columns of labels, weights or ids, which are never in a row
    skip_missing: bool = False
    max_expansion: float | None = None  # in place of the usual limit
    fill_absent: bool = False  # whether a chunk that was never written holds its fill value
    spelling: Spelling = field(default_factory=Spelling)
    fitted: tuple[str, ...] = ()  # a result's columns, which a table of named ones must have
    vectors: str = ""  # a result's column or array of vectors, which is read if it is there

    @property
    def patterns(self) -> tuple[str, ...]:
        return (self.column,) if isinstance(self.column, str) else self.column or ()


@dataclass
class RowFile(ABC):
    """One file of any format, which reads runs of its rows into a buffer."""

    path: Path
    count: int
    width: int
    dtype: torch.dtype
    description: str = field(default="", kw_only=True)  # of the part that is read
    skip_missing: bool = field(default=False, kw_only=True)
    derived: bool = field(default=False, kw_only=True)  # whether `transform` wrote it
    part: tuple[str, ...] = field(default=(), kw_only=True)  # the array's or the columns' names
    axes: tuple[int, ...] = field(default=(), kw_only=True)  # an array's, before the rows' width
    table: "Table" = field(init=False, repr=False, compare=False)  # all that the file holds

    @property
    def leading(self) -> tuple[int, ...]:
        """The shape that the rows are laid out in."""
        return self.axes or (self.count,)

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The name of each, where a table has a named column a dimension."""
        return ()

    @property
    def vector_name(self) -> str:
        """That of the one column or array that holds the rows, if it has one."""
        return self.part[0] if self.part else ""

    @property
    def seekable(self) -> bool:
        """Whether the format lets a few rows be read cheaply from anywhere."""
        return False

    @property
    def lead_in(self) -> int:
        """The most rows that may have to be decoded to reach a given one."""
        return 0 if self.seekable else self.count

    def read(self, runs: Sequence[Run], out: Tensor) -> Tensor | None:
        """Fill `out`. Under `skip_missing` a row with a null or NaN is zeros, and is flagged."""
        self.fill(runs, out)
        return blank_missing(out) if self.skip_missing else None

    @abstractmethod
    def fill(self, runs: Sequence[Run], out: Tensor) -> None:
        """A null that is to be skipped becomes NaN."""


class SequentialFile(RowFile):
    """Rows that are decoded in order. A read goes on from where the last one stopped."""

    _cursor: tuple[int, NDArray[Any], Iterator[NDArray[Any]]] | None = None

    @abstractmethod
    def blocks(self, start: int) -> Iterator[NDArray[Any]]:
        """The rows from `start` on."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cursor": None}

    def fill(self, runs: Sequence[Run], out: Tensor) -> None:
        for start, stop in runs:
            cursor, self._cursor = self._cursor, None
            if cursor is None or cursor[0] != start:
                cursor = start, np.empty(0), self.blocks(start)
            _, rows, blocks = cursor
            while start < stop:
                if not len(rows):
                    rows = next(blocks, rows)
                if not (taken := min(len(rows), stop - start)):
                    raise cut_short(self.path)
                out[:taken], rows = tensor_of(rows[:taken]), rows[taken:]
                out, start = out[taken:], start + taken
            if stop < self.count:
                self._cursor = stop, rows, blocks


class Table(ABC):
    """One file of any format, as named columns."""

    derived = False
    selection = Selection()  # that it was opened under
    textual = False  # whether every cell is text, whatever it spells
    headed = True  # whether the file names its columns; if not, they are "0", "1" and so on
    implied: Sequence[str] = ()  # an index that only counts the rows, and is read only by name

    def __init__(self, source: Source, stored: Sequence[str]) -> None:
        self.path, self.stored = source.path, list(stored)
        self.declared = source.schema
        # A column that a table gained later is null in its older files.
        given = dict.fromkeys(source.schema.names if source.schema else ()) | {**source.partitions}
        self.partitions = {k: v for k, v in given.items() if k not in self.stored}

    @property
    def names(self) -> Sequence[str]:
        return [*self.stored, *self.partitions]

    def has(self, name: str) -> bool:
        return name in self.names or name in self.implied

    def class_names(self, name: str) -> tuple[str, ...]:
        """What a column's integers stand for, where the file says."""
        return ()

    def count(self, name: str) -> int:
        return self._count(None if name in self.partitions else self._known(name))

    def values(self, name: str, start: int = 0) -> Iterator[Values]:
        """The column from a row on, in batches. Text is of kind U, and a null is masked."""
        if name not in self.partitions:
            yield from self._values(self._known(name), start)
            return
        value, count = self.partitions[name], self._count(None)
        for first in range(start, count, 1 << 16):
            same = np.full(min(1 << 16, count - first), value or "")
            yield np.ma.masked_array(same, value is None)

    def columns(self, names: Sequence[str]) -> Iterator[list[Values]]:
        """The `values` of columns of one length, side by side."""
        joint = [name for name in names if self._is_plain(name)]
        others = [name for name in names if not self._is_plain(name)]
        readers = [([batch] for batch in self.values(name)) for name in others]
        for batch in _abreast([*readers, self._plain_values(joint, 0)] if joint else readers):
            found = dict(zip([*others, *joint], batch, strict=True))
            yield [found[name] for name in names]

    def _is_plain(self, name: str) -> bool:
        """Whether `_plain_values` reads this column, and others with it."""
        return False

    def _plain_values(self, names: Sequence[str], start: int) -> Iterator[list[Values]]:
        raise NotImplementedError

    @abstractmethod
    def rows(self, selection: Selection) -> RowFile: ...

    @abstractmethod
    def _count(self, name: str | None) -> int:
        """The length of a stored column, or of the whole table."""

    @abstractmethod
    def _values(self, name: str, start: int) -> Iterator[Values]: ...

    def _known(self, name: str) -> str:
        if name not in self.stored and name not in self.implied:
            raise InputError(f"{self.path} has no column {name!r}, only {some(self.names)}")
        return name


def _abreast(readers: Sequence[Iterator[list[Values]]]) -> Iterator[list[Values]]:
    """Each reader's columns, cut wherever any reader's batch ends."""
    held = [next(reader, []) for reader in readers]
    while held and all(held):
        size = min(len(own[0]) for own in held)
        yield [column[:size] for own in held for column in own]
        held = [
            [column[size:] for column in own] if len(own[0]) > size else next(reader, [])
            for own, reader in zip(held, readers, strict=True)
        ]


def blank_missing(rows: Tensor) -> Tensor:
    """Zero the rows that hold NaN, and flag them."""
    missing = rows.amax(1).isnan()
    rows[missing] = 0
    return missing


def some(names: Sequence[str]) -> str:
    """Names for a message of one line."""
    shown = [name[:60] if name and name.isprintable() else repr(name[:60]) for name in names]
    return ", ".join(shown if len(shown) <= 10 else [*shown[:6], "…", *shown[-3:]])


@contextmanager
def decoding(path: Path, kind: str) -> Iterator[None]:
    """Name the file when a library fails on it. Damage can make a parser raise anything."""
    try:
        yield
    except (EigenstreamError, ImportError, MemoryError, PermissionError, FileNotFoundError):
        raise
    except Exception as error:
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EMFILE):  # no fault of the file
            raise
        cause = first_line(error)[:200]
        raise InputError(f"{path} is truncated or damaged, or is not {kind}: {cause}") from error
