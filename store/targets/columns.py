"""The values that a file holds for its rows, and the ways in which they can be read."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice
from pathlib import Path

import numpy as np

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import Source, Table, Values, some
from eigenstream.store.formats.columns import is_id, is_unnamed
from eigenstream.store.labels import NO_CLASS
from eigenstream.store.targets.spool import BATCH

AS_FLAGS = "save lists of names as 0/1 flags, as scikit-learn's MultiLabelBinarizer gives them"


@dataclass(frozen=True)
class Request:
    """Where the flags say that the targets, or the weights, are."""

    noun: str  # "target" or "weight"
    sources: Sequence[Source] = ()  # none, if they are beside the rows
    patterns: Sequence[str] = ()  # that found those
    names: tuple[str, ...] = ()
    others: tuple[str, ...] = ()  # the columns that other flags name
    several: bool = False  # whether all of a table's columns are wanted, if none is named
    kept: frozenset[str] = frozenset()  # words that are surely labels
    fitted: tuple[str, ...] = ()  # the names of a head's flags or regression targets


@dataclass(frozen=True)
class Column:
    """One reading of a file."""

    path: Path
    names: tuple[str, ...]  # none, if the file names nothing
    leading: tuple[int, ...]  # the shape that its rows are laid out in
    batches: Callable[[], Iterator[Values]]  # each of two axes
    typed: bool  # a text file has no types, so "1" may be a number there
    first_line: int = 0  # where it is known, and each row is one line
    doubt: str = ""  # what may explain a count that does not fit
    table: Table | None = None
    classes: tuple[str, ...] = ()  # the name of each code, where the file gives them
    picked: tuple[str, ...] = ()  # the table's columns, even if they are only numbered

    @property
    def count(self) -> int:
        return math.prod(self.leading)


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

    def file_of(self, place: int) -> int:
        return min(bisect_right(self._starts, place), len(self.columns)) - 1

    def where(self, place: int) -> str:
        file = self.file_of(place)
        column, row = self.columns[file], place - self._starts[file]
        line = f" (line {column.first_line + row})" if column.first_line else ""
        return f"{column.path}: row {row}{line}"


def chosen(table: Table, request: Request) -> tuple[str, ...]:
    """The columns that were named or fitted, or else the one that is no id, weight or partition."""
    if not table.names:
        raise InputError(f"{table.path} holds no array or column of {request.noun}s")
    offer = f"pass --{request.noun}-column with one of {some(table.names)}"
    if table.textual and table.headed:
        offer += " (or its number from 0, if the file has no header)"
    if lacking := [name for name in request.names if not table.has(name)]:
        raise InputError(f"{table.path} has no column {lacking[0]!r}; {offer}")
    fitted = request.fitted
    if fitted and set(fitted) == set(request.names or fitted) <= set(table.names):
        return fitted
    if request.names or len(table.stored) == 1:
        return request.names or (table.stored[0],)
    left = [name for name in table.stored if name not in request.others]
    left = [name for name in left if not (is_id(name) or is_unnamed(name))]
    if len(left) == 1 or (left and (request.several or len(fitted) > 1)):
        return tuple(left)
    commas = "" if table.headed else "; if its commas are decimal marks, write points"
    raise InputError(f"{table.path}: {offer}{commas}")


def readings(table: Table, request: Request) -> list[Column]:
    """An array may have lost its leading axes as the rows did, all of them or all but the last."""
    names = chosen(table, request)
    path, entries = table.path, table.count(names[0])
    if any(table.count(name) != entries for name in names):
        raise InputError(f"{path}: {listed(names)} differ in length")
    axes = _axes(table, names, request) if entries and not table.textual else ()
    classes = table.class_names(names[0]) if len(names) == 1 else ()

    def batches(width: int) -> Iterator[Values]:
        for batch in cells(table, names):
            own = np.ma.masked_equal(batch, NO_CLASS) if classes else batch
            yield own.reshape(-1, width)

    taken = "a header" if table.headed else "a row"
    doubt = f"its first line was taken for {taken}, and a line of empty cells counts"
    unnamed = not table.headed or names == tuple(map(str, range(len(names))))
    shapes = {1: (entries, *axes)} if len(names) == 1 else {len(names): (entries,)}
    shapes |= {axes[-1]: (entries, *axes[:-1])} if axes else {}
    return [
        Column(
            path,
            () if unnamed else names,
            leading,
            partial(batches, width),
            typed=not table.textual and names[0] not in table.partitions,
            doubt=doubt if table.textual else "",
            table=table,
            classes=classes,
            picked=names,
        )
        for width, leading in reversed(shapes.items())
    ]


def cells(table: Table, names: Sequence[str]) -> Iterator[Values]:
    """One column, or several side by side, in small batches."""
    for parts in table.columns(names):
        whole = parts[0] if len(parts) == 1 else np.ma.column_stack(parts)
        step = max(1, BATCH // max(1, math.prod(whole.shape[1:])))
        yield from (whole[start : start + step] for start in range(0, len(whole), step))


def _axes(table: Table, names: Sequence[str], request: Request) -> tuple[int, ...]:
    """The shape of a row's value."""
    try:
        firsts = [part.shape[1:] for parts in islice(table.columns(names), 1) for part in parts]
    except InputError as error:
        if request.several and len(names) == 1 and "list" in str(error):
            raise InputError(f"{error}; {AS_FLAGS}") from error
        raise
    if not (firsts and all(axes := max(firsts))):
        raise InputError(f"{table.path} has no value in a row of {names[0]!r}")
    if len(names) > 1 and axes:
        raise InputError(f"{table.path}: each of {listed(names)} must have one value a row")
    return tuple(axes)
