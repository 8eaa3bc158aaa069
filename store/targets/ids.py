"""Pairing rows with their targets by a column of ids, and noticing when that is needed."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import product, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import Table, Values
from eigenstream.store.targets.columns import Series, evenly, is_id, is_index
from eigenstream.store.targets.spool import BATCH, Spool

_COMPARED = 4  # shared columns, besides those that are named as ids are
_JOIN = """
    SELECT coalesce(min(theirs.place), -1), coalesce(max(theirs.place), -1), ours.id
    FROM (SELECT * FROM ours ORDER BY id LIMIT -1) AS ours LEFT JOIN theirs USING (id)
    GROUP BY ours.place ORDER BY ours.place
"""  # sorted first, so that the index is read once through, and not at random


def joined(ours: Series, theirs: Series) -> Spool:
    """For each of our ids, its place among theirs, or −1. Ours may repeat, but theirs may not."""
    try:
        with closing(sqlite3.connect("")) as database:  # a temporary one, which spills to disk
            for name, series in (("ours", ours), ("theirs", theirs)):
                database.execute(f"CREATE TABLE {name} (place INTEGER PRIMARY KEY, id TEXT)")
                database.executemany(f"INSERT INTO {name} VALUES (?, ?)", enumerate(_ids(series)))
            database.execute("CREATE INDEX by_id ON theirs (id)")
            order = Spool(_places(database.execute(_JOIN), theirs), np.int64)
    except sqlite3.OperationalError as error:
        raise InputError(f"cannot join {theirs.path} by id in TMPDIR: {error}") from error
    if all((order.read(*run) < 0).all() for run in order.runs()):
        like = [f"{each.path} has ids like {next(_ids(each))!r:.40}" for each in (ours, theirs)]
        raise InputError(f"no id is in both: {like[0]}, and {like[1]}")
    return order


def refuse_other_order(
    ours: Sequence[Table], theirs: Sequence[Table], spared: Sequence[str]
) -> None:
    """Rows are about to be paired by their places, so a column that both have must agree.

    Ids may not differ at all. Any other column shows disorder by holding the same values elsewhere.
    """
    names = [_common(tables, spared) for tables in (ours, theirs)]
    shared = [name for name in names[0] if name in names[1]]
    likely = (
        [name for name in own if is_id(name) or is_index(tables[0], name)][:_COMPARED]
        for own, tables in zip(names, (ours, theirs), strict=True)
    )
    pairs = [(name, name) for name in shared if is_id(name)] + list(product(*likely))
    pairs += [(name, name) for name in shared if not is_id(name)][:_COMPARED]
    for one, other in dict.fromkeys(pairs):
        difference, permuted = _compared(_cells(ours, one), _cells(theirs, other))
        if difference and (permuted or (one == other and is_id(one))):
            flags = " ".join(f"--id-column {name!r}" for name in dict.fromkeys([one, other]))
            raise InputError(
                f"{theirs[0].path} is not in the order of {ours[0].path}: {other!r} {difference}; "
                f"pass {flags} to pair them by it, or --id-column '' to pair them as they lie"
            )


def _common(tables: Sequence[Table], spared: Sequence[str]) -> list[str]:
    everywhere = set.intersection(*(set(table.names) for table in tables)) - set(spared)
    return [name for name in tables[0].names if name in everywhere]


def _cells(tables: Sequence[Table], name: str) -> Iterator[list[str | None]]:
    """It ends early if the column holds vectors, or anything else that is no id."""

    def batches() -> Iterator[Values]:
        for batch in (batch for table in tables for batch in table.values(name)):
            if batch.size != len(batch):
                return
            yield np.ma.MaskedArray(_spelled(batch.reshape(-1)))

    try:
        yield from (batch.tolist() for batch in evenly(batches()))
    except InputError:  # a file that is damaged is refused when its rows or targets are read
        return


def _compared(ours: Iterator[list[Any]], theirs: Iterator[list[Any]]) -> tuple[str, bool]:
    """The first difference, and whether both hold the same values."""
    difference, balance, row = "", 0, 0
    for one, other in zip_longest(ours, theirs):
        if one is None or other is None:
            return difference, False
        if one != other:
            unlike = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
            if not difference and (at := next(unlike, None)) is not None:
                difference = f"is {other[at]!r:.40} in row {row + at}, not {one[at]!r:.40}"
            balance += sum(map(hash, one)) - sum(map(hash, other))
        row += len(one)
    return difference, balance == 0


def _ids(series: Series) -> Iterator[str | None]:
    for place, batch in series:
        if batch.shape[1] != 1:
            raise InputError(f"{series.where(place)} has {batch.shape[1]:,} ids, not one")
        if batch.dtype.kind == "f":
            exact = 2.0 ** (np.finfo(batch.dtype).nmant + 1)
            if (rounded := np.ma.filled(abs(batch) >= exact, False)).any():
                where = series.where(place + int(rounded.argmax()))
                raise InputError(f"{where} has an id too large for a float; save ids as integers")
        yield from _spelled(batch[:, 0]).tolist()


def _spelled(values: Values) -> NDArray[Any]:
    """As text, in which 7, 7.0 and "7" are one id, and a null is None."""
    data, null = values.data, np.ma.getmaskarray(values)
    words = np.strings.strip(data.astype(np.float64 if data.dtype.kind == "f" else str).astype(str))
    null = null | (words == "") | (words == "nan")
    spelled = words.astype(object)
    for place in np.flatnonzero(np.strings.endswith(words, ".0")):
        if (whole := spelled[place][:-2]).lstrip("-").isdigit():
            spelled[place] = whole
    spelled[null] = None
    return spelled


def _places(found: sqlite3.Cursor, theirs: Series) -> Iterator[NDArray[Any]]:
    while batch := found.fetchmany(BATCH // 4):
        for first, last, name in batch:
            if first != last:
                raise InputError(
                    f"{theirs.where(last)} repeats the id {name!r:.40} of {theirs.where(first)}; "
                    "keep one of them"
                )
        yield np.array([[first] for first, _, _ in batch])
