"""Pairing rows with their targets by a column of ids, and noticing when that is needed."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import chain, islice, product, takewhile, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import Table, Values
from eigenstream.store.labels import brief
from eigenstream.store.targets.columns import Series, cells, is_id, is_index
from eigenstream.store.targets.spool import BATCH, Spool

Id = int | str | None

_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,18})(\.0+)?")
_GLANCED, _COMPARED = 64, 4  # of the shared columns that are not named as ids are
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
                database.execute(f"CREATE TABLE {name} (place INTEGER PRIMARY KEY, id)")
                database.executemany(f"INSERT INTO {name} VALUES (?, ?)", enumerate(_ids(series)))
            database.execute("CREATE INDEX by_id ON theirs (id)")
            order = Spool(_places(database.execute(_JOIN), theirs), np.int64)
    except sqlite3.OperationalError as error:
        raise InputError(f"cannot join {theirs.path} by id in TMPDIR: {error}") from error
    if all((order.read(*run) < 0).all() for run in order.runs()):
        like = [f"{each.path} has ids like {brief(next(_ids(each)))}" for each in (ours, theirs)]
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
    others = [name for name in shared if not is_id(name)][:_GLANCED]
    if len(others) > _COMPARED:  # those with the most distinct values tell most
        others.sort(key=lambda name: -len(set(next(_cells(theirs, name), ()))))
    pairs += [(name, name) for name in others[:_COMPARED]]
    for one, other in dict.fromkeys(pairs):
        difference, permuted, displaced = _compared(_cells(ours, one), _cells(theirs, other))
        if difference and (permuted or (one == other and (displaced or is_id(one)))):
            flags = " ".join(f"--id-column {name!r}" for name in dict.fromkeys([one, other]))
            raise InputError(
                f"{theirs[0].path} is not in the order of {ours[0].path}: {other!r} {difference}; "
                f"pass {flags} to pair them by it, or --id-column '' to pair them as they lie"
            )


def _common(tables: Sequence[Table], spared: Sequence[str]) -> list[str]:
    everywhere = set.intersection(*(set(table.names) for table in tables)) - set(spared)
    return [name for name in tables[0].names if name in everywhere]


def _cells(tables: Sequence[Table], name: str) -> Iterator[list[Id]]:
    """Runs of one length. It ends early if the column holds anything that is no id."""
    batches = (batch for table in tables for batch in cells(table, name))
    single = takewhile(lambda batch: batch.size == len(batch), batches)
    every = chain.from_iterable(map(_spelled, single))
    with suppress(InputError):  # a file that is damaged is refused when its values are read
        while run := list(islice(every, BATCH // 16)):
            yield run


def _compared(ours: Iterator[list[Any]], theirs: Iterator[list[Any]]) -> tuple[str, bool, bool]:
    """The first difference, whether both hold the same values, and whether a unique one moved."""
    difference, balance, displaced, row = "", 0, False, 0
    for one, other in zip_longest(ours, theirs):
        if one is None or other is None:
            return difference, False, displaced
        if one != other:
            unlike = [n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b]
            if unlike and not difference:
                at = unlike[0]
                difference = f"is {brief(other[at])} in row {row + at}, not {brief(one[at])}"
            balance += sum(map(hash, map(repr, one))) - sum(map(hash, map(repr, other)))
            if len(seen := set(other)) == len(other) and len(set(one)) == len(one):
                displaced |= any(one[place] in seen for place in unlike)
        row += len(one)
    return difference, balance == 0, displaced


def _ids(series: Series) -> Iterator[Id]:
    for place, batch in series:
        if batch.shape[1] != 1:
            raise InputError(f"{series.where(place)} has {batch.shape[1]:,} ids, not one")
        if batch.dtype.kind == "f":
            exact = 2.0 ** (np.finfo(batch.dtype).nmant + 1)
            if (rounded := np.ma.filled(abs(batch) >= exact, False)).any():
                where = series.where(place + int(rounded.argmax()))
                raise InputError(f"{where} has an id too large for a float; save ids as integers")
        yield from _spelled(batch)


def _spelled(values: Values) -> list[Id]:
    """So that 7, 7.0 and "7" are one id."""
    found: list[Any] = values.reshape(-1).tolist()
    return found if values.dtype.kind == "i" else list(map(_id_of, found))


def _id_of(value: object) -> Id:
    if value is None or (text := str(value).strip()) in ("", "nan"):
        return None
    whole = _WHOLE.fullmatch(text)
    return number if whole and -(2**63) <= (number := int(whole[1])) < 2**63 else text


def _places(found: sqlite3.Cursor, theirs: Series) -> Iterator[NDArray[Any]]:
    while batch := found.fetchmany(BATCH // 4):
        for first, last, name in batch:
            if first != last:
                raise InputError(
                    f"{theirs.where(last)} repeats the id {brief(name)} of {theirs.where(first)}; "
                    "keep one of them"
                )
        yield np.array([[first] for first, _, _ in batch])
