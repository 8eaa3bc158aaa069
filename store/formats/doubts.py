"""Refusing a CSV file whose first lines could be read otherwise than DuckDB reads them."""

import math
import re
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean, mode

from eigenstream.core.errors import InputError
from eigenstream.store.formats.base import DoubtError, HeaderDoubtError, Spelling
from eigenstream.store.formats.cells import COMMA_NUMBER, THOUSANDS, kind_of
from eigenstream.store.formats.columns import Kind
from eigenstream.store.labels import number_in

_SEPARATORS = {";": "';'", "\t": "tab", "|": "'|'", ",": ",", " ": "space"}  # as flags give them
_ENCLOSED = re.compile(r'"[^"]*"|\[[^\][]*\]')


def check_separator(
    path: Path, lines: Sequence[str], found: str, width: int, stated: Spelling
) -> None:
    """DuckDB prefers commas to all else, knows no spaces, and takes uneven lines for one column."""
    bare = _ENCLOSED.sub("_", "".join(lines[:200])).splitlines()
    bare = [line for line in bare if line.strip()]
    for mark, flag in _SEPARATORS.items() if bare and (found == "," or width == 1) else ():
        pieces, even = bare[-1].split(mark), len({line.count(mark) for line in bare}) == 1
        if len(pieces) == 1 or mark == stated.decimal or (width > 1 and mark in ", "):
            continue
        numeric = 2 * sum(kind_of([piece]) is Kind.NUMBERS for piece in pieces) > len(pieces)
        if even and (width > 1 or numeric):
            commas = any(re.match(COMMA_NUMBER, piece) for piece in pieces)
            raise DoubtError(
                f"{path} seems to have {mark!r} between its cells; if so, pass --separator {flag}"
                + " --decimal ," * commas
                + " (or else --separator ,)" * (width > 1)
            )
        if numeric and width == 1:
            raise uneven(path, lines, mark)


def uneven(path: Path, lines: Sequence[str], separator: str) -> InputError:
    counts = {line: _ENCLOSED.sub("", line).count(separator) + 1 for line in lines if line.strip()}
    usual = mode(counts.values())
    odd = (f"{line[:30].strip()!r} has {n:,} cells" for line, n in counts.items() if n != usual)
    cause = f"the line that begins {line}, not {usual:,}" if (line := next(odd, "")) else ""
    return DoubtError(
        f"{path}: {cause or 'no separator and quote fit its lines'}; "
        "mend that, or say how it is written with --separator, --decimal or --quote"
    )


def check_title(path: Path, title: Sequence[Sequence[str]], width: int, *, expected: bool) -> None:
    """DuckDB passes over whatever lines come before those of the usual width."""
    for cells in title:
        if 2 * sum(number_in(cell) is not None for cell in cells) > len(cells) > 1:
            raise InputError(f"{path}: its first lines differ in their numbers of cells")
    if title and not expected:
        raise DoubtError(
            f"{path} has no header of {width:,} cells under {title[-1][0][:30]!r}; "
            "pass --no-header if that is a title"
            + ", or --decimal , if it heads one column"
            * (width == 2)
        )


def headed(path: Path, first: Sequence[str], rows: Sequence[Sequence[str]], found: bool) -> bool:
    """DuckDB sees a header by words above numbers, and in any table with no column of numbers."""
    places = [
        n for n, own in enumerate(zip(*rows[:8] or [first], strict=True)) if kind_of(own).is_numeric
    ]
    alike = [n for n in places if kind_of([first[n]]).is_numeric]
    top, *below = ([number_in(row[n]) or 0 for n in alike] for row in [first, *rows[:8]])
    whole = all(isinstance(value, int) for row in below for value in row)
    counting = bool(top) and [first[n] for n in alike] == list(map(str, range(len(top))))
    if counting and (found or not first[0] or (len(top) > 1 and not whole)):
        return True  # as pandas numbers the columns that have no names
    if found := found or not (rows or alike):
        doubtful = 2 * len(alike) > len(places)
    else:  # years, wavelengths and the like
        over_fractions = not whole and all(isinstance(value, int) for value in top)
        ordered = _order(top) if len(top) > 2 or over_fractions else 0
        in_turn = len(top) == 2 and top[1] - top[0] == 1
        doubtful = in_turn or ordered > min(map(_order, below), default=ordered)
        doubtful |= all(first[n].isdecimal() for n in alike) and _are_column_numbers(top, below)
    if doubtful:
        raise HeaderDoubtError(
            f"{path}: its first line may be a header or a row; pass --header or --no-header"
        )
    return found


def _are_column_numbers(top: Sequence[float], below: Sequence[Sequence[float]]) -> bool:
    """Whether they may be pandas' own, of columns that were picked or put in another order."""
    if len(set(top)) < max(len(top), 2) or not below:
        return False
    every = list(range(len(top)))
    columns = zip(*below, strict=True)
    chance = math.prod(fmean(isinstance(value, int) for value in own) for own in columns)
    if sorted(top) == every and (len(top) > 3 or chance < 1):
        return not all(sorted(row) == every for row in below)  # as rankings are
    return chance < 0.02  # of a row that is all whole


def _order(row: Sequence[float]) -> int:
    """2 if the numbers go by even, whole steps, 1 if they rise or fall throughout, and else 0."""
    steps = [after - before for before, after in pairwise(row)]
    if not steps or min(steps) <= 0 <= max(steps):
        return 0
    return 1 + (len(set(steps)) == 1 and isinstance(steps[0], int))


def check_decimal(path: Path, rows: Sequence[Sequence[str]], separator: str) -> None:
    columns = [own for own in zip(*rows, strict=True) if separator != "," or "," in "".join(own)]
    numbers = [cell for own in columns if kind_of(own) is Kind.NUMBERS for cell in own]
    if cell := next((cell for cell in numbers if re.match(COMMA_NUMBER, cell)), None):
        raise not_a_point(path, cell)
    pointed = [cell for cell in numbers if "." in cell] if separator != "," else []
    if pointed and all(re.match(THOUSANDS, cell) for cell in pointed):
        raise DoubtError(
            f"{path} has {pointed[0]!r}; pass --decimal . if that is a fraction, or else save it "
            "with no mark for thousands"
        )


def not_a_point(place: object, cell: str) -> DoubtError:
    return DoubtError(
        f"{place} has {cell[:60]!r}; pass --decimal , if that comma is a decimal mark, or else "
        "save it with no mark for thousands"
    )
