"""How a CSV file is written. DuckDB works that out from its first lines.

DuckDB's guess is not trusted with a row: it can take one for a title or a header, and it prefers
commas between cells to commas in numbers. So its readings are compared, and checked.
"""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.csv

from eigenstream.store.formats.base import decoding

_NUMBER = re.compile(r"\s*[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|infinity|nan)\s*", re.I)
VECTOR = re.compile(r"\s*[\[({]\s*[-+.\d](?:[-+.,\de\s]+|nan|inf)*+[\])}]\s*", re.I)
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*")
Cells = list[list[str]]


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str
    escape: str | None
    skip: int  # lines of a title
    width: int
    decimal: str = "."

    def is_blank(self, line: bytes) -> bool:
        """In a file of one column, a blank line is a null."""
        return self.width > 1 and not (line if self.delimiter == " " else line.strip(b" "))

    def parse_options(self, uneven: str = "error") -> Any:
        return pyarrow.csv.ParseOptions(
            delimiter=self.delimiter,
            quote_char=self.quote,
            escape_char=self.escape or False,
            newlines_in_values=True,
            ignore_empty_lines=self.width > 1,
            invalid_row_handler=lambda row: "skip" if self.is_blank(row.text.encode()) else uneven,
        )


def sniff(path: Path, sample: bytes) -> tuple[Dialect, Cells]:
    """The dialect that leaves the least text unread as numbers, and the cells under any title."""
    best: tuple[float, Dialect, Cells] | None = None
    with tempfile.NamedTemporaryFile(suffix=".csv") as copy, decoding(path, "a CSV file"):
        # DuckDB takes one kind of line end, and takes a line of spaces for a cell.
        copy.writelines(b"\n" if line.isspace() else line + b"\n" for line in sample.splitlines())
        copy.flush()
        for delimiter in (None, ";", "\t", ",", " "):
            if best and (best[0] == 1 or (delimiter in (",", " ") and best[1].width > 1)):
                break
            if delimiter and (delimiter.encode() not in sample):
                continue
            for dialect in _asked(copy.name, delimiter):
                cells = _cells(sample, dialect)
                last = [cell for row in cells[len(cells) // 2 :][-4:] for cell in row if cell]
                numeric = [cell for cell in last if is_number(cell) or VECTOR.fullmatch(cell)]
                share = sum(map(len, numeric)) / max(sum(map(len, last)), 1)
                # Words have spaces and commas too, so those part a lone column only into numbers.
                fits = delimiter not in (",", " ") or len(numeric) > 0.6 * len(last)
                if not best or (fits and share > best[0]):
                    best = share, dialect, cells
        if best is None:
            raise ValueError("no separator and quote fit its lines")
    _, dialect, cells = best
    return replace(dialect, decimal=_decimal(cells)), cells


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


@cache
def _database() -> Any:
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    return duckdb.connect(config={**offline, "threads": 1})


def _asked(name: str, delimiter: str | None) -> Iterator[Dialect]:
    """Nothing, if DuckDB finds no dialect. Under a given delimiter, lines may be uneven."""
    given = ", delim = $delimiter, ignore_errors = true" if delimiter else ""
    query = f"""
        SELECT Delimiter, Quote, Escape, SkipRows, len(Columns)
        FROM sniff_csv($name, all_varchar = true, comment = '', max_line_size = 16777216{given})
    """
    values = {"name": name} | ({"delimiter": delimiter} if delimiter else {})
    try:
        with _database().cursor() as cursor:
            found, quote, escape, skip, width = cursor.execute(query, values).fetchone()
    except duckdb.InvalidInputException:
        return
    # Quotes that the first lines lack may come later.
    yield Dialect(
        found, quote if quote == "'" else '"', "\\" * (escape == "\\") or None, skip, width
    )


def _cells(sample: bytes, dialect: Dialect) -> Cells:
    names = list(map(str, range(dialect.width)))
    table = pyarrow.csv.read_csv(
        pa.py_buffer(b"".join(sample.splitlines(keepends=True)[dialect.skip :]) or b"\n"),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(sample) + 1),
        dialect.parse_options(uneven="skip"),  # such a line is refused when it is read
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    return [list(row) for row in zip(*(column.to_pylist() for column in table), strict=True)]


def _decimal(cells: Cells) -> str:
    commas = [cell for row in cells for cell in row if "," in cell and is_number(cell)]
    if not commas or any("." in cell and is_number(cell) for row in cells for cell in row):
        return "."
    # Under a point, 1,234 is refused as it is read: it may be a thousand or a fraction.
    return "." if all(map(_THOUSANDS.fullmatch, commas)) else ","
