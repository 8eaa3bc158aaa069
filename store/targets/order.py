"""Noticing that two tables, which are about to be paired row by row, are in different orders."""

import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice, takewhile, zip_longest
from typing import NamedTuple

from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import PickledError, Table
from eigenstream.store.formats.columns import is_id, is_unnamed
from eigenstream.store.labels import brief
from eigenstream.store.targets.agreement import first_disagreement
from eigenstream.store.targets.columns import cells
from eigenstream.store.targets.ids import Id, spelled
from eigenstream.store.targets.names import AS_THEY_LIE

_RUN = 4096
_GLANCED, _COMPARED = 64, 4  # of the columns that are not named as ids are
_STORED_INDEX = re.compile(r"__index_level_\d+__")

Pair = tuple[str, str]  # a column's name among the rows, and in the other tables


class _Digest(NamedTuple):
    values: int  # in any order
    sequence: int


class _Comparison(NamedTuple):
    difference: str  # the first
    displaced: bool  # whether all the values, or a unique one, have merely moved
    disagreement: str  # a difference among so many that no rounding or spelling explains them


class _Side:
    """Tables, end to end, and the columns that all of them have."""

    def __init__(self, tables: Sequence[Table], spared: Collection[str]) -> None:
        self.tables, self.path = tables, tables[0].path
        everywhere = set.intersection(*(set(table.names) for table in tables)) - set(spared)
        self.names = [name for name in tables[0].names if name in everywhere]
        self.faults: dict[str, InputError] = {}  # of the columns that could not be read

    def runs(self, name: str) -> Iterator[Sequence[Id]]:
        """Of one length. They end early if the column holds anything that is no id."""
        batches = (batch for table in self.tables for batch in cells(table, [name]))
        single = takewhile(lambda batch: batch.size == len(batch), batches)
        try:
            yield from _runs(chain.from_iterable(map(spelled, single)))
        except InputError as error:
            self.faults[name] = error

    def glance(self, name: str) -> Sequence[Id]:
        return next(self.runs(name), ())

    def is_distinct(self, name: str) -> bool:
        return len(set(first := self.glance(name))) == len(first) > 0

    def counts_up(self, name: str) -> bool:
        return list(first := self.glance(name)) in ([*range(n, n + len(first))] for n in (0, 1))

    def is_index(self, name: str) -> bool:
        """Whether it is where pandas and R write the rows' own names."""
        first = not self.tables[0].headed and name == self.tables[0].names[0]
        return first or is_unnamed(name) or bool(_STORED_INDEX.fullmatch(name))

    def implied(self) -> list[str]:
        """An index that some of the tables keep only as a count of their rows."""
        names = dict.fromkeys(name for table in self.tables for name in table.implied)
        return [name for name in names if all(table.has(name) for table in self.tables)]

    def keys(self, without: Collection[str] = (), also: Sequence[str] = ()) -> dict[str, _Digest]:
        """The columns that may identify the rows, by their names or else by their values."""
        names = [name for name in self.names if name not in without]
        named = [name for name in names if is_id(name) or self.is_index(name)]
        others = filter(self.is_distinct, [name for name in names if name not in named][:_GLANCED])
        chosen = [*named[:_COMPARED], *islice(others, _COMPARED), *also]
        return {name: _digest(self.runs(name)) for name in chosen}


def refuse_other_order(
    rows: Sequence[Table],
    tables: Sequence[Table],
    spared: Collection[str],
    features: Collection[str] = (),
) -> None:
    """No `spared` column is looked at, and one of the `features` only if both sides have it."""
    ours, theirs = _Side(rows, spared), _Side(tables, spared)
    shared, doubts = _namesakes(ours.names, theirs.names), list[InputError]()
    ids = [pair for pair in shared if is_id(pair[0])]
    others = [pair for pair in shared if pair not in ids][:_GLANCED]
    if len(others) > _COMPARED:  # those with the most distinct values tell most
        others.sort(key=lambda pair: -len(set(theirs.glance(pair[1]))))
    for own, name in (*ids, *others[:_COMPARED]):
        found = _compared(ours.runs(own), theirs.runs(name))
        if found.difference and (found.displaced or (own, name) in ids):
            key = ids if (own, name) in ids and not theirs.is_distinct(name) else [(own, name)]
            raise _disorder(ours, theirs, f"{name!r} {found.difference}", key)
        if found.disagreement:
            sign = f"{name!r} {found.disagreement}"
            doubts.append(_disorder(ours, theirs, sign, [(own, name)], " if they spell it alike"))
    doubts += filter(None, (_unread(ours, theirs, pair) for pair in (*ids, *others)))
    # pandas counts the rows of every table, so that says something only beside another index.
    indexed = any(ours.is_index(name) for name in ours.names if name not in features)
    their_keys = theirs.keys(also=theirs.implied() if indexed else ())
    our_keys = ours.keys(features) if their_keys else {}
    agreed = [name for name, digest in their_keys.items() if digest in our_keys.values()]
    # Either side may have numbered its rows afresh, so a count of them proves nothing.
    if any(theirs.is_distinct(name) and not theirs.counts_up(name) for name in agreed):
        return
    _compare_keys(ours, our_keys, theirs, {n: d for n, d in their_keys.items() if n not in agreed})
    if doubts:
        raise doubts[0]


def _namesakes(ours: Sequence[str], theirs: Sequence[str]) -> list[Pair]:
    """The columns that both sides have, in any case."""
    found = {name.casefold(): name for name in theirs} | {name: name for name in theirs}
    pairs = ((own, found.get(own, found.get(own.casefold()))) for own in ours)
    exact = set(ours)
    return [
        (own, name)
        for own, name in pairs
        if name is not None and (name == own or name not in exact)
    ]


def _unread(ours: _Side, theirs: _Side, pair: Pair) -> InputError | None:
    """A column that could not be compared, unless both hold lists or the like, which are no ids."""
    found = (side.faults.get(name) for side, name in zip((ours, theirs), pair, strict=True))
    faults = list(filter(None, found))
    if not faults or (len(faults) == 2 and not isinstance(faults[0], PickledError)):
        return None
    return InputError(
        f"{pair[1]!r} may show that {theirs.path} is not in the order of {ours.path}, but "
        f"{faults[0]}; or pass {AS_THEY_LIE}"
    )


def _compare_keys(
    ours: _Side, our_keys: dict[str, _Digest], theirs: _Side, unmatched: dict[str, _Digest]
) -> None:
    """Whatever the two sides call a column, it shows disorder by holding the same values."""
    for name, digest in unmatched.items():
        if own := next((own for own in our_keys if our_keys[own].values == digest.values), None):
            difference = _compared(ours.runs(own), theirs.runs(name)).difference
            raise _disorder(ours, theirs, f"{name!r} {difference}", [(own, name)])
        if (is_id(name) or theirs.is_index(name)) and _is_shuffled(theirs, name, digest):
            raise InputError(
                f"{theirs.path} may not be in the order of {ours.path}: {name!r} numbers its rows "
                f"in another order; sort them by it if that is the rows' order, "
                f"or pass {AS_THEY_LIE}"
            )


def _disorder(
    ours: _Side, theirs: _Side, sign: str, key: Sequence[Pair], proviso: str = ""
) -> InputError:
    names = (own if own == name else f"{own}={name}" for own, name in key)
    flags = " ".join(f"--id-column {shlex.quote(name)}" for name in names)
    return InputError(
        f"{theirs.path} is not in the order of {ours.path}: {sign}; "
        f"pass {flags} to pair them by that{proviso}, or {AS_THEY_LIE}"
    )


def _is_shuffled(side: _Side, name: str, digest: _Digest) -> bool:
    """Whether a column holds its rows' numbers, from 0 or from 1, in another order."""
    count = sum(table.count(name) for table in side.tables)
    if not all(isinstance(cell, int) and 0 <= cell <= count for cell in side.glance(name)):
        return False
    numbers = (_digest(_runs(range(low, low + count))) for low in (0, 1))
    return next((own != digest for own in numbers if own.values == digest.values), False)


def _runs(values: Iterable[Id]) -> Iterator[Sequence[Id]]:
    every = iter(values)
    return iter(lambda: list(islice(every, _RUN)), [])


def _digest(runs: Iterable[Sequence[Id]]) -> _Digest:
    values = sequence = 0
    for run in runs:
        texts = tuple(map(repr, run))  # an integer's own hash is itself, and sums of those collide
        values, sequence = values + sum(map(hash, texts)), hash((sequence, texts))
    return _Digest(values, sequence)


def _compared(ours: Iterator[Sequence[Id]], theirs: Iterator[Sequence[Id]]) -> _Comparison:
    difference, disagreement, balance, displaced, row = "", "", 0, False, 0

    def words(one: Sequence[Id], other: Sequence[Id], at: int | None) -> str:
        return (
            "" if at is None else f"is {brief(other[at])} in row {row + at}, not {brief(one[at])}"
        )

    for one, other in zip_longest(ours, theirs):
        if one is None or other is None:
            return _Comparison(difference, displaced, "")
        if one != other:
            unlike = [n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b]
            difference = difference or words(one, other, next(iter(unlike), None))
            disagreement = disagreement or words(one, other, first_disagreement(one, other))
            balance += _digest([one]).values - _digest([other]).values
            if len(seen := set(other)) == len(other) and len(set(one)) == len(one):
                displaced |= any(one[place] in seen for place in unlike)
        row += len(one)
    return _Comparison(difference, displaced or not balance, disagreement)
