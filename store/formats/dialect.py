"""How a CSV file is written: as the flags say, and otherwise as DuckDB finds its first lines."""

import codecs
import csv
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb

from eigenstream.core.errors import InputError
from eigenstream.store.formats import doubts
from eigenstream.store.formats.base import Spelling
from eigenstream.store.formats.cells import FLAGS, NULLS, kind_of
from eigenstream.store.formats.columns import Kind
from eigenstream.store.text import MAX_RECORD, format_of

_ROWS = 200  # of the sample, from which the columns' kinds are told
# A title of one or two cells, or a blank line, as a spreadsheet pads it.
_PADDED = re.compile(r'("[^"]*"|[^,;\t]*)([,;\t][^,;\t]+[,;\t])?[,;\t]+\s*')
_SNIFF = """
    SELECT Delimiter, Quote || Escape = '"\\', SkipRows, HasHeader, len(Columns)
    FROM sniff_csv($path, comment = '', auto_type_candidates = ['DOUBLE'], nullstr = $nulls,
                   max_line_size = 16777216{})
"""


@dataclass(frozen=True)
class Dialect:
    separator: str
    quote: str
    escape: str | None
    decimal: str
    headed: bool
    names: list[str]
    kinds: list[Kind]
    flags: frozenset[str]  # the columns of True and False
    offset: int  # bytes before the first row


def sniff(path: Path, sample: bytes, stated: Spelling) -> Dialect:
    """`sample` is the file's first lines."""
    text = sample.removeprefix(codecs.BOM_UTF8)
    lines, quote = _lines(path, text), '"' if stated.quote is None else stated.quote
    separator, escaped, skip, headed, width = _asked(path, lines, stated)
    if not stated.separator:
        doubts.check_separator(path, lines[skip:], separator, width, stated)
    escape = "\\" if escaped else None
    csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_RECORD))
    reader = csv.reader(
        lines[skip:], delimiter=separator, quotechar=quote or None, escapechar=escape
    )
    first = next((row for row in reader if len(row) == width), [""] * width)
    after, rows = skip + reader.line_num, [r for r in islice(reader, _ROWS) if len(r) == width]
    if not stated.decimal:
        doubts.check_decimal(path, rows or [first], separator)

    title = [line.strip().split(separator) for line in lines[:skip] if line.strip()]
    if title and len(title[-1]) == width - 1 > 1 and kind_of(title[-1]) is Kind.OTHER:
        # R leaves out the name of its row names, and DuckDB then takes the header for a title.
        names, headed, rows, after = ["", *title.pop()], True, [first, *rows], skip
        names = [name.strip(quote) for name in names]
    elif (
        headed := doubts.headed(path, first, rows, headed)
        if stated.header is None
        else stated.header
    ):
        names = first
    else:
        names, rows, after = list(map(str, range(width))), [first, *rows], skip
    doubts.check_title(path, title, width, expected=headed or stated.header is False)

    names, columns = _named(names), list(zip(*rows, strict=True)) or [()] * width
    kinds = list(map(kind_of, columns))
    numeric = {names[n]: cells for n, cells in enumerate(columns) if kinds[n] is Kind.NUMBERS}
    flags = frozenset(name for name, cells in numeric.items() if FLAGS & set(cells))
    offset = len(sample) - len(text) + len("".join(lines[:after]).encode())
    return Dialect(
        separator, quote, escape, stated.decimal or ".", headed, names, kinds, flags, offset
    )


def _lines(path: Path, text: bytes) -> list[str]:
    if not text.strip():
        raise InputError(f"{path} is empty")
    try:
        if b"\0" in text:
            raise UnicodeError
        return [line.decode() for line in text.splitlines(keepends=True)]
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def _asked(path: Path, lines: Sequence[str], stated: Spelling) -> tuple[str, bool, int, bool, int]:
    """The separator, whether backslashes escape, a title's lines, any header, and the width."""
    tab = "\t" if format_of(path) == ".tsv" and "\t" in lines[-1] else None
    given = {"delim": stated.separator or tab, "decimal_separator": stated.decimal}
    given = {
        name: value for name, value in {**given, "quote": stated.quote}.items() if value is not None
    }
    # DuckDB wants one kind of line end. It takes spaces for a row, and a padded title for a header.
    plain = ["" if line.isspace() else line.rstrip("\r\n") for line in lines]
    titled = (n for n, line in enumerate(plain) if line and not _PADDED.fullmatch(line))
    padded = 0 if stated.header is False else next(titled, 0)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".csv") as copy:
        print(*plain[padded:], sep="\n", file=copy, flush=True)
        query = _SNIFF.format("".join(f", {name} = ${name}" for name in given))
        try:
            with _database().cursor() as cursor:
                found = cursor.execute(query, {"path": copy.name, "nulls": NULLS, **given})
                separator, escaped, skip, headed, width = found.fetchone()
        except duckdb.Error as error:
            raise doubts.uneven(path, lines, given.get("delim") or ",") from error
    return separator, escaped, padded + skip, headed, width


@cache
def _database() -> Any:
    offline = {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    return duckdb.connect(config={**offline, "threads": 1})


def _named(header: Sequence[str]) -> list[str]:
    """A blank name is filled in as pandas does it."""
    names = [name.strip() for name in (header[0].removeprefix("# "), *header[1:])]  # np.savetxt's
    taken = set(names)
    blanks = (f"Unnamed: {place}" for place in range(len(names)))
    return [
        own or blank + ".1" * (blank in taken) for own, blank in zip(names, blanks, strict=True)
    ]
