"""Pairing rows with their targets by columns of ids."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import Values
from eigenstream.store.labels import brief
from eigenstream.store.targets.columns import Series
from eigenstream.store.targets.spool import BATCH, Spool

Id = int | str | None
Key = Sequence[Series]  # the columns that identify a row together

_WHOLE = re.compile(r"(0|-?[1-9][0-9]{0,18})(\.0+)?")
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d:\d\d)(\.\d+)?(Z|[-+][\d:]{2,5})?)?")
# Their ids are grouped first, so that those which repeat on both sides cost no more than others.
_GROUP = """
    CREATE TABLE spans (id PRIMARY KEY, first, last) WITHOUT ROWID;
    INSERT INTO spans SELECT id, min(place), max(place) FROM theirs WHERE id NOTNULL GROUP BY id;
"""
_JOIN = """
    SELECT coalesce(first, -1), coalesce(last, -1), ours.id
    FROM (SELECT * FROM ours ORDER BY id LIMIT -1) AS ours LEFT JOIN spans USING (id)
    ORDER BY ours.place
"""  # sorted first, so that the spans are read once through, and not at random


def joined(ours: Key, theirs: Key) -> Spool:
    """For each of our ids, its place among theirs, or −1. Ours may repeat, but theirs may not."""
    try:
        with closing(sqlite3.connect("")) as database:  # a temporary one, which spills to disk
            for name, key in (("ours", ours), ("theirs", theirs)):
                database.execute(f"CREATE TABLE {name} (place INTEGER PRIMARY KEY, id)")
                database.executemany(f"INSERT INTO {name} VALUES (?, ?)", enumerate(_keyed(key)))
            database.executescript(_GROUP)
            order = Spool(_places(database.execute(_JOIN), theirs[0]), np.int64)
    except sqlite3.OperationalError as error:
        raise InputError(f"cannot join {theirs[0].path} by id in TMPDIR: {error}") from error
    if all((order.read(*run) < 0).all() for run in order.runs()):
        like = [f"{key[0].path} has ids like {brief(next(_keyed(key)))}" for key in (ours, theirs)]
        raise InputError(f"no id is in both: {like[0]}, and {like[1]}")
    return order


def spelled(values: Values) -> list[Id]:
    """So that 7, 7.0 and "7" are one id, and so is one moment however it is written."""
    found: list[Any] = (values.astype(str) if values.dtype.kind == "M" else values).ravel().tolist()
    return found if values.dtype.kind == "i" else list(map(_id_of, found))


def _id_of(value: object) -> Id:
    if value is None or (text := str(value).strip()) in ("", "nan", "NaT"):
        return None
    if (whole := _WHOLE.fullmatch(text)) and -(2**63) <= (number := int(whole[1])) < 2**63:
        return number
    if time := _TIME.fullmatch(text):
        day, clock, fraction, zone = time.groups("")
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(f"{day} {clock or '00:00'}{zone or 'Z'}")
            return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S}{fraction.rstrip('.0')}"
    return text


def _keyed(key: Key) -> Iterator[Id]:
    if len(key) == 1:
        return _ids(key[0])
    rows = zip(*map(_ids, key), strict=True)
    return (None if None in parts else repr(parts) for parts in rows)


def _ids(series: Series) -> Iterator[Id]:
    for place, batch in series:
        if batch.shape[1] != 1:
            raise InputError(f"{series.where(place)} has {batch.shape[1]:,} ids, not one")
        if batch.dtype.kind == "f":
            exact = 2.0 ** (np.finfo(batch.dtype).nmant + 1)
            if (rounded := np.ma.filled(abs(batch) >= exact, False)).any():
                where = series.where(place + int(rounded.argmax()))
                raise InputError(f"{where} has an id too large for a float; save ids as integers")
        yield from spelled(batch)


def _places(found: sqlite3.Cursor, theirs: Series) -> Iterator[NDArray[Any]]:
    while batch := found.fetchmany(BATCH // 4):
        for first, last, name in batch:
            if first != last:
                raise InputError(
                    f"{theirs.where(last)} repeats the id {brief(name)} of {theirs.where(first)}; "
                    "keep one of them, or repeat --id-column for a key of several columns"
                )
        yield np.array([[first] for first, _, _ in batch])
