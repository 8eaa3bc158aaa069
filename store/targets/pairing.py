"""Finding each row's values: beside it, at the same place in another file, or under its id."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from eigenstream.core.checks import listed
from eigenstream.core.errors import InputError
from eigenstream.store.dataset import Dataset
from eigenstream.store.formats import CSV, open_table
from eigenstream.store.formats.base import RowFile, Selection, Source, Table
from eigenstream.store.labels import number_in
from eigenstream.store.locations import in_parallel
from eigenstream.store.targets import columns, ids, lines, names
from eigenstream.store.targets.columns import Column, Request, Series
from eigenstream.store.targets.order import refuse_other_order
from eigenstream.store.targets.spool import Spool
from eigenstream.store.text import format_of

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Paired:
    """Values as their files hold them, and the rows that they belong to."""

    series: Series
    beside: bool = False
    tables: Sequence[Table] = ()  # those that may show their order, where it pairs the rows
    key: ids.Key = ()  # the rows' ids, where those pair them
    order: Spool | None = None  # with ids: each row's place in the series, or −1

    @property
    def names(self) -> tuple[str, ...]:
        return self.series.columns[0].names

    def in_row_order(self, values: Spool, absent: float) -> Spool:
        return values if self.order is None else values.taken(self.order, absent)

    def where(self, row: int) -> str:
        """The file and the row that hold this row's value, or should."""
        if self.order is None:
            return self.series.where(row)
        if (place := int(self.order.read(row, row + 1)[0, 0])) >= 0:
            return self.series.where(place)
        return f"{self.key[0].where(row)}, whose id is not in {self.series.path},"

    def __str__(self) -> str:
        first, more = self.series.columns[0], len(self.series.columns) - 1
        named = f"column{'s' * (len(first.picked) > 1)} {listed(first.picked or first.names, 3)}"
        if self.beside:
            return f"{named} beside the rows"
        files = f"{first.path} and {more:,} more" if more else str(first.path)
        key = [name for series in self.key for name in series.columns[0].names]
        by = f", paired by {listed(key) or 'id'}" if self.key else ""
        return f"{named} of {files}{by}" if first.names else f"{files}{by}"


@dataclass(frozen=True)
class Rows:
    """A dataset, as far as pairing goes."""

    dataset: Dataset
    patterns: Sequence[str]
    selection: Selection
    # Each id column's name in the rows, and in the other files.
    id_columns: Sequence[tuple[str, str]] = ()
    unchecked: bool = False  # whether the user says to pair them as they lie

    def paired(self, request: Request) -> Paired:
        if not request.sources:
            return Paired(self._beside(request), beside=True)
        return self._by_id(request) if self.id_columns else self._by_place(request)

    def has(self, name: str) -> bool:
        return any(file.table.has(name) for file in self.dataset.files)

    def _beside(self, request: Request) -> Series:
        def column(file: RowFile) -> Column:
            return _fitted([columns.readings(file.table, request)], [file.leading], request)[0]

        return Series(in_parallel(column, self.dataset.files, self.dataset.paths))

    def _by_id(self, request: Request) -> Paired:
        ours, theirs = zip(*self.id_columns, strict=True)

        def keyed(source: Source) -> list[Column]:
            tables = _tables(source, (*request.names, *theirs), self.selection)
            if lacking := [name for name in theirs if not (tables and tables[0].has(name))]:
                raise InputError(f"{source.path} has no column {lacking[0]!r} of ids")
            key = [columns.readings(tables[0], Request("id", names=(n,)))[-1] for n in theirs]
            if any(column.count != key[0].count for column in key):
                raise InputError(f"{source.path}: {listed(theirs)} differ in length")
            readings = columns.readings(tables[0], request)
            return [*_fitted([readings], [key[0].leading], request, " with ids"), *key]

        values, *their_key = map(Series, zip(*_opened(keyed, request.sources), strict=True))
        if not any(column.count for column in values.columns):
            raise InputError(f"{values.path} holds no {request.noun}s")
        key = [self._beside(Request("id", names=(name,))) for name in ours]
        return Paired(values, key=key, order=ids.joined(key, their_key))

    def _by_place(self, request: Request) -> Paired:
        opened = _opened(partial(self._readings, request=request), request.sources)
        filled = [place for place, own in enumerate(opened) if any(each.count for each in own)]
        if not filled:
            raise InputError(f"{request.sources[0].path} holds no {request.noun}s")
        files, rows, found = [opened[place] for place in filled], self.dataset.files, list[Column]()
        ours = names.Files(self.dataset.sources, self.patterns)
        theirs = names.Files([request.sources[place] for place in filled], request.patterns)
        counts, lengths = [file.count for file in rows], [own[0].count for own in files]
        if self.unchecked:
            groups = names.end_to_end(ours, theirs)
        else:
            alike = counts == lengths and len(set(counts)) == len(counts)
            groups = names.groups(ours, theirs, request.noun, alike=alike)
        for some, others in groups:
            own, readings = [rows[place] for place in some], [files[place] for place in others]
            shapes = [file.leading for file in own]
            way = next(iter(_fitting(readings, shapes)), [each[0] for each in readings])
            if (tables := self._telling(way)) and own[0].path != way[0].path:
                spared = [*columns.chosen(tables[0], request), *request.others]
                refuse_other_order([file.table for file in own], tables, spared, own[0].part)
            where = f" in {own[0].path}" if len(own) < len(rows) else ""
            recut = f"; if the files are only cut at other rows, pass {names.AS_THEY_LIE}"
            remedy = recut if where and sum(counts) == sum(lengths) else ""
            found += _fitted(readings, shapes, request, where, remedy)
        return Paired(Series(found), tables=self._telling(found))

    def _telling(self, way: Sequence[Column]) -> list[Table]:
        """Their tables, if each has a column that might show its order."""
        tables = [column.table for column in way if column.table]
        tables = [table for table in tables if len(table.names) + len(table.implied) > 1]
        return tables if len(tables) == len(way) and not self.unchecked else []

    def _readings(self, source: Source, request: Request) -> list[Column]:
        path, wanted, unnamed = source.path, request.names, replace(request, names=())
        tables = _tables(source, wanted, self.selection)
        if format_of(path) == ".npy":
            ways = [replace(way, names=()) for way in columns.readings(tables[0], unnamed)]
        elif tables:
            return [way for table in tables for way in columns.readings(table, request)]
        elif lines.is_headed_by(path, wanted):
            return lines.readings(path, request)
        else:
            ways = [way for way in lines.readings(path, unnamed) if not way.names]
        # A file of targets that names nothing has only one thing that a name can mean.
        meant = ways and request.noun == "target" and len(wanted) == 1 and not wanted[0].isdecimal()
        if wanted and not meant:
            raise InputError(
                f"{path} has no column {listed(wanted)}, as it holds just one thing; "
                f"leave out --{request.noun}-column, or give a file that has it"
            )
        return ways


def _opened[T](opener: Callable[[Source], T], sources: Sequence[Source]) -> list[T]:
    return in_parallel(opener, sources, (source.path for source in sources))


def _tables(source: Source, wanted: Sequence[str], selection: Selection) -> list[Table]:
    """Each way to read a file as a table. Text with one value a line has none.

    The `wanted` names say whether a CSV file has a header, unless they could be places as well.
    With none, only a first line of numbers could be a row.
    """
    path, opener = source.path, partial(open_table, source, selection=selection)
    if (suffix := format_of(path)) not in (".txt", *CSV.suffixes):
        return [opener()]
    lone = lines.is_headed_by(path, wanted)
    if not lines.has_separators(path, spaces=not lone) or (lone and suffix == ".txt"):
        return []
    if not all(map(str.isdecimal, wanted)):
        tables = [opener(header=True)]
    else:
        tables = [opener(header=False)]
        with suppress(InputError):  # a row's cells may repeat, as names may not
            tables.append(opener(header=True))
        if not wanted and any(number_in(name) is None for name in tables[-1].stored):
            del tables[:-1]
    having = [table for table in tables if set(wanted) <= set(table.names)]
    if len(tables[0].stored) == 1 or (lone and not having):
        return []
    return having or tables[-1:]


def _fitting(files: Sequence[Sequence[Column]], shapes: Sequence[Shape]) -> list[Sequence[Column]]:
    """The ways to read these files, all alike, that give as many values as there are rows."""
    count = sum(map(math.prod, shapes))
    return [way for way in zip(*files, strict=False) if sum(own.count for own in way) == count]


def _fitted(
    files: Sequence[Sequence[Column]],
    shapes: Sequence[Shape],
    request: Request,
    where: str = "",
    remedy: str = "",
) -> Sequence[Column]:
    """The one way that gives a value to each row, where the rows are laid out in these shapes."""
    fitting, first, count = _fitting(files, shapes), files[0][0], sum(map(math.prod, shapes))
    if len(fitting) > 1:
        raise InputError(
            f"{first.path} fits the rows with or without a header, as it has blank lines; "
            "remove those, and write NA for a missing value"
        )
    if not fitting:
        found = f"{sum(own[0].count for own in files):,} {request.noun}s in {first.path}"
        found += f" and {len(files) - 1:,} more" if len(files) > 1 else ""
        doubt = f" ({first.doubt})" if first.doubt else ""
        raise InputError(f"there are {count:,} rows{where} but {found}{doubt}{remedy}")
    distinct = {column.leading: column for column in fitting[0]}
    for shape in set(shapes):
        for column in distinct.values():
            if not _nests(column.leading, shape):
                raise InputError(
                    f"{column.path} lays its {request.noun}s out as {column.leading}, but the rows "
                    f"are {shape}; give it the rows' shape, or flatten it in their order"
                )
    return fitting[0]


def _nests(values: Shape, rows: Shape) -> bool:
    """Whether values that lose their axes keep to their rows. The first axis may span files."""
    inner, own = [size for size in values if size > 1][1:], [size for size in rows if size > 1]
    return not inner or own[-len(inner) :] == inner
