"""The values that a file holds for its rows, and the ways in which they can be read."""

import math
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

import numpy as np

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import Source, Table, Values, some
from eigenstream.store.targets.spool import BATCH

_ID = re.compile(r"(?i:(.*[ _.-])?(ids?|[gu]?uid|key|idx|index))|.*[a-z]I[dD]|__index_level_\d+__")
_UNNAMED = re.compile(r"Unnamed: \d+")
_DECIMAL = re.compile(r"\s*[-+]?\d+,\d+(e[-+]?\d+)?\s*", re.IGNORECASE)
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}\.\d{3}\s*")


@dataclass(frozen=True)
class Request:
    """Where the flags say that the targets, or the weights, are."""

    noun: str  # "target" or "weight"
    sources: Sequence[Source] = ()  # none, if they are beside the rows
    names: tuple[str, ...] = ()
    others: tuple[str, ...] = ()  # the columns that other flags name
    several: bool = False  # whether all of a table's columns are wanted, if none is named
    in_order: bool = False  # whether the files were named one by one
    kept: frozenset[str] = frozenset()  # words that are surely labels


@dataclass(frozen=True)
class Column:
    """One reading of a file: `count` rows of values."""

    path: Path
    names: tuple[str, ...]  # none, if the file names nothing
    count: int
    batches: Callable[[], Iterator[Values]]  # each of two axes
    typed: bool  # a text file has no types, so "1" may be a number there
    first_line: int = 0  # where it is known, and each row is one line
    doubt: str = ""  # what may explain a count that does not fit


class Series:
    """Several files' values, end to end."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self.columns, self.path = columns, columns[0].path
        self._starts = [0, *accumulate(column.count for column in columns)]
        self.typed = all(column.typed for column in columns)
        for column in columns:
            if column.names != (names := columns[0].names) and len(names + column.names) > 2:
                raise InputError(
                    f"{column.path} has {listed(column.names)}, but {self.path} has "
                    f"{listed(names)}; pass --target-column for each"
                )

    def __iter__(self) -> Iterator[tuple[int, Values]]:
        """Each batch, after the place of its first row."""
        place, width = 0, None
        for column, stop in zip(self.columns, self._starts[1:], strict=True):
            for batch in filter(len, column.batches()):
                if batch.shape[1] != (width := width or batch.shape[1]):
                    found = f"{batch.shape[1]:,} values, but {self.where(0)} has {width:,}"
                    raise InputError(f"{self.where(place)} has {found}")
                yield place, batch
                place += len(batch)
            if place != stop:
                raise InputError(f"{column.path} changed while it was being read")

    def where(self, place: int) -> str:
        file = min(bisect_right(self._starts, place), len(self.columns)) - 1
        column, row = self.columns[file], place - self._starts[file]
        line = f" (line {column.first_line + row})" if column.first_line else ""
        return f"{column.path}: row {row}{line}"


def is_id(name: str) -> bool:
    """Whether columns of this name usually identify their rows."""
    return bool(_ID.fullmatch(name))


def is_index(table: Table, name: str) -> bool:
    """Whether a column has no name, and is where pandas and R write the rows' own."""
    return bool(_UNNAMED.fullmatch(name)) or (not table.headed and name == table.names[0])


def chosen(table: Table, request: Request) -> tuple[str, ...]:
    """The columns that were named, or else the one that is no id, weight or partition."""
    if not table.names:
        raise InputError(f"{table.path} holds no array or column of {request.noun}s")
    offer = f"pass --{request.noun}-column with one of {some(table.names)}"
    if lacking := [name for name in request.names if name not in table.names]:
        raise InputError(f"{table.path} has no column {lacking[0]!r}; {offer}")
    if request.names or len(table.stored) == 1:
        return request.names or (table.stored[0],)
    left = [name for name in table.stored if name not in request.others and not is_id(name)]
    left = [name for name in left if not _UNNAMED.fullmatch(name)]
    if len(left) == 1 or (left and request.several):
        return tuple(left)
    commas = "" if table.headed else "; if its commas are decimal marks, write points"
    raise InputError(f"{table.path}: {offer}{commas}")


def readings(table: Table, names: Sequence[str]) -> list[Column]:
    """An array may have lost its leading axes as the rows did, all of them or all but the last."""
    path, entries = table.path, table.count(names[0])
    if any(table.count(name) != entries for name in names):
        raise InputError(f"{path}: {listed(names)} differ in length")
    peeked = names if entries and not table.textual else ()
    firsts = [first.shape[1:] for name in peeked for first in islice(table.values(name), 1)]
    axes = max(firsts, default=())
    typed = not table.textual and names[0] not in table.partitions

    def batches(width: int) -> Iterator[Values]:
        if len(names) == 1:
            return (batch.reshape(-1, width) for batch in cells(table, names[0]))
        each = zip(*(_evenly(cells(table, name)) for name in names), strict=True)
        return (np.ma.column_stack(parts) for parts in each)

    size, widths = entries * math.prod(axes), dict.fromkeys([*axes[-1:], 1])
    if peeked and not (firsts and all(axes)):
        raise InputError(f"{path} has no value in a row of {names[0]!r}")
    if len(names) > 1 and axes:
        raise InputError(f"{path}: each of {listed(names)} must have one value a row")
    taken = "a header" if table.headed else "a row"
    doubt = (
        f"its first line was taken for {taken}, and a line of empty cells counts"
        if table.textual
        else ""
    )
    shown = tuple(names) if table.headed or len(names) == 1 else ()
    return [
        Column(path, shown, size // width, partial(batches, width), typed, doubt=doubt)
        for width in widths
    ]


def cells(table: Table, name: str) -> Iterator[Values]:
    """In small batches, and with points for the decimal commas of a CSV file that has those."""

    def pointed(cell: str) -> str:
        if _THOUSANDS.fullmatch(cell):
            raise InputError(f"{table.path} has decimal commas, and {cell!r}; use one decimal mark")
        return cell.replace(",", ".") if _DECIMAL.fullmatch(cell) else cell

    commas = table.textual and vars(table)["dialect"].decimal == ","
    for whole in table.values(name):
        step = max(1, BATCH // max(1, math.prod(whole.shape[1:])))
        for batch in (whole[start : start + step] for start in range(0, len(whole), step)):
            if commas:
                yield np.ma.MaskedArray([*map(pointed, batch.data.tolist())], batch.mask)
            else:
                yield batch


def _evenly(batches: Iterable[Values], size: int = BATCH // 16) -> Iterator[Values]:
    """The same cells in batches of one size, so that two columns can be read side by side."""
    held: list[Values] = []
    for batch in batches:
        held.append(batch)
        if sum(map(len, held)) >= size:
            whole = np.ma.hstack(held)
            end = len(whole) // size * size
            yield from (whole[start : start + size] for start in range(0, end, size))
            held = [whole[end:]]
    if sum(map(len, held)):
        yield np.ma.hstack(held)
