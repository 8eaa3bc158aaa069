"""Finding each row's values: beside it, at the same place in another file, or under its id."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.store.dataset import Dataset
from eigenstream.store.formats import CSV, open_table
from eigenstream.store.formats.base import Source, Table
from eigenstream.store.locations import in_parallel
from eigenstream.store.targets import columns, ids, lines, names
from eigenstream.store.targets.columns import Column, Request, Series
from eigenstream.store.targets.spool import Spool
from eigenstream.store.text import format_of


@dataclass(frozen=True)
class Paired:
    """Values as their files hold them, and the rows that they belong to."""

    series: Series
    beside: bool = False
    tables: Sequence[Table] = ()  # those of several columns, where rows are paired by place
    row_ids: Series | None = None
    order: Spool | None = None  # with ids: each row's place in the series, or −1

    @property
    def names(self) -> tuple[str, ...]:
        return self.series.columns[0].names

    def in_row_order(self, values: Spool, absent: float) -> Spool:
        return values if self.order is None else values.taken(self.order, absent)

    def where(self, row: int) -> str:
        """The file and the row that hold this row's value, or should."""
        if self.order is None or self.row_ids is None:
            return self.series.where(row)
        if (place := int(self.order.read(row, row + 1)[0, 0])) >= 0:
            return self.series.where(place)
        return f"{self.row_ids.where(row)}, whose id is not in {self.series.path},"

    def __str__(self) -> str:
        first, more = self.series.columns[0], len(self.series.columns) - 1
        named = f"column{'s' * (len(first.names) > 1)} {listed(first.names, 3)}"
        if self.beside:
            return f"{named} beside the rows"
        files = f"{first.path} and {more:,} more" if more else str(first.path)
        by = f", paired by {listed(self.row_ids.columns[0].names)}" if self.row_ids else ""
        return f"{named} of {files}{by}" if first.names else f"{files}{by}"


@dataclass(frozen=True)
class Rows:
    """A dataset, as far as pairing goes."""

    dataset: Dataset
    in_order: bool  # whether its files were named one by one
    id_columns: tuple[str, ...] = ()  # in the rows and then, if it differs, in the other files

    def paired(self, request: Request) -> Paired:
        if not request.sources:
            return Paired(self._beside(request), beside=True)
        if any(self.id_columns):
            return self._by_id(request)
        return self._by_place(request)

    def has(self, name: str) -> bool:
        return name in self._tables[0].names

    @cached_property
    def _tables(self) -> list[Table]:
        return _opened(open_table, self.dataset.sources)

    def _beside(self, request: Request) -> Series:
        def column(place: int) -> Column:
            table, count = tables[place], self.dataset.files[place].count
            readings = columns.readings(table, columns.chosen(table, request))
            return _fitted([readings], count, "", request)[0]

        tables = self._tables
        return Series(in_parallel(column, range(len(tables)), self.dataset.paths))

    def _by_id(self, request: Request) -> Paired:
        def keyed(source: Source) -> tuple[Column, Column]:
            table = _table(source, (*request.names, name := self.id_columns[-1]))
            if table is None or name not in table.names:
                raise InputError(f"{source.path} has no column {name!r} of ids")
            key = columns.readings(table, [name])[-1]
            readings = columns.readings(table, columns.chosen(table, request))
            return key, _fitted([readings], key.count, " with ids", request)[0]

        keys, values = zip(*_opened(keyed, request.sources), strict=True)
        if not any(key.count for key in keys):
            raise InputError(f"{keys[0].path} holds no {request.noun}s")
        ours = self._beside(Request("id", names=self.id_columns[:1]))
        return Paired(Series(values), row_ids=ours, order=ids.joined(ours, Series(keys)))

    def _by_place(self, request: Request) -> Paired:
        files = _opened(partial(_File, request=request), request.sources)
        files = [file for file in files if any(each.count for each in file.readings)]
        if not files:
            raise InputError(f"{request.sources[0].path} holds no {request.noun}s")
        paths, dataset, found = [file.source.path for file in files], self.dataset, list[Column]()
        used = list[_File]()
        for ours, theirs in names.groups(dataset.sources, paths, request, in_order=self.in_order):
            own, first = [files[place] for place in theirs], dataset.files[ours[0]].path
            used += own
            if (tables := _tables_of(own)) and not self.id_columns and first != own[0].source.path:
                spared = [*own[0].readings[0].names, *request.others]
                ids.refuse_other_order([self._tables[place] for place in ours], tables, spared)
            count = sum(dataset.files[place].count for place in ours)
            where = f" in {first}" if len(ours) < len(dataset.files) else ""
            found += _fitted([file.readings for file in own], count, where, request)
        return Paired(Series(found), tables=() if self.id_columns else _tables_of(used))


class _File:
    """A file of targets or weights, and its readings."""

    def __init__(self, source: Source, request: Request) -> None:
        self.source, self.table = source, _table(source, request.names)
        if self.table is None:
            self.readings = lines.readings(source.path, request)
            return
        chosen = columns.chosen(self.table, request)
        self.readings = columns.readings(self.table, chosen)
        if format_of(source.path) == ".npy" and not request.names:
            self.readings = [replace(reading, names=()) for reading in self.readings]


def _opened[T](opener: Callable[[Source], T], sources: Sequence[Source]) -> list[T]:
    return in_parallel(opener, sources, (source.path for source in sources))


def _tables_of(files: Sequence[_File]) -> list[Table]:
    """None, unless each has a column that might show its order."""
    tables = [file.table for file in files if file.table and len(file.table.names) > 1]
    return tables if len(tables) == len(files) else []


def _table(source: Source, wanted: Sequence[str]) -> Table | None:
    """None for text with one value a line, as a CSV file of one column is."""
    path, suffix = source.path, format_of(source.path)
    lone = suffix in (".txt", *CSV.suffixes) and lines.may_hold(path, wanted)
    if lone and (suffix == ".txt" or not lines.has_separators(path)):
        return None
    opener = partial(open_table, source)
    if not (table := opener()).textual:
        return table
    if lone and (len(table.stored) == 1 or not set(wanted) <= set(table.names)):
        return None
    # pandas heads a Series that has no name with ",0", which looks like a row.
    if not table.headed and any(np.ma.getmaskarray(next(table.values("0")))[:1]):
        return opener(header=True)
    if not set(wanted) <= set(table.names):  # the names show whether there is a header
        other = opener(header=not table.headed)
        return other if set(wanted) <= set(other.names) else table
    return table


def _fitted(
    files: Sequence[Sequence[Column]], count: int, where: str, request: Request
) -> Sequence[Column]:
    """The one way to read these files, all alike, that gives a value for each row."""
    ways = list(zip(*files, strict=False))
    fitting = [way for way in ways if sum(column.count for column in way) == count]
    first = ways[0][0]
    if len(fitting) > 1:
        raise InputError(
            f"{first.path} fits the rows with or without a header, as it has blank lines; "
            "remove those, and write NA for a missing value"
        )
    if not fitting:
        found = f"{sum(column.count for column in ways[0]):,} {request.noun}s in {first.path}"
        found += f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        doubt = f" ({first.doubt})" if first.doubt else ""
        raise InputError(f"there are {count:,} rows{where} but {found}{doubt}")
    return fitting[0]
