"""What the first lines of a CSV file say: where its rows begin, and what its columns are."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from eigenstream.core.errors import InputError
from eigenstream.store.formats.columns import Kind
from eigenstream.store.formats.dialect import VECTOR, Cells, Dialect, is_number, sniff

NULLS = ("", "NA", "N/A", "#N/A", "n/a", "null", "NULL", "None", "NaN", "nan", "<NA>", "\\N")
# Numbers as a spreadsheet shows them, or as the ends of a list. They are refused as they are read,
# where other text would be passed over.
_SHOWN = re.compile(
    r"\s*[\[({]?[-+−]?[$€£¥]?\s?(\d{1,3}([,.'\s]\d{3})+|\d+)([.,]\d*)?(e[-+]\d+)?\s?[-%$€\])}]?\s*"
)
_INTEGER = re.compile(r"\s*-?\d{1,18}\s*")


@dataclass(frozen=True)
class Heading:
    dialect: Dialect
    names: list[str]
    kinds: list[Kind]
    headed: bool
    offset: int  # bytes before the first row
    empty: bool


def read_heading(path: Path, sample: bytes, header: bool | None) -> Heading:
    """`sample` is the file's first lines. `header` says whether it has one, if that is known."""
    text = sample.removeprefix(codecs.BOM_UTF8)
    try:
        if "\0" in text.decode():
            raise UnicodeError
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    if not text.strip():
        raise InputError(f"{path} is empty")
    dialect, cells = sniff(path, text)
    lines = text.splitlines(keepends=True)
    kinds = [_kind(column) for column in zip(*cells[len(cells) > 1 :], strict=True)]
    # A spreadsheet pads its title with separators, so that DuckDB takes it for the header.
    padded = next((n for n, row in enumerate(cells) if any(map(str.strip, row[1:]))), 0)
    padded = padded if padded and _names_numbers(cells[padded], kinds) else 0
    title = [line.decode().strip() for line in lines[: dialect.skip] if line.strip()]
    cells, skipped = cells[padded:], _lines_of(lines, dialect, cells[:padded])
    headed = _is_header(path, cells, kinds) if header is None else header
    names = _names(cells[0]) if headed else _names_in_title(path, title, dialect, header)
    for line in title:
        if 2 * sum(map(is_number, own := line.split(dialect.delimiter))) > len(own):
            raise InputError(f"{path}: its first lines differ in their numbers of cells")
    if headed:
        skipped = _lines_of(lines, dialect, cells[:1], skipped)
    body = cells[headed:]
    kinds = [_kind(column) for column in zip(*body, strict=True)] or [Kind.NULLS] * len(names)
    offset = len(sample) - len(text) + sum(map(len, lines[:skipped]))
    positions = list(map(str, range(dialect.width)))
    empty = not sample[offset:].strip()
    return Heading(dialect, names or positions, kinds, headed or bool(names), offset, empty)


def _lines_of(
    lines: Sequence[bytes], dialect: Dialect, rows: Cells, start: int | None = None
) -> int:
    """The line after these rows, which follow the title unless `start` says otherwise."""
    line = dialect.skip if start is None else start
    for row in rows:
        while dialect.is_blank(lines[line].strip(b"\r\n")):
            line += 1
        line += len(f"<{''.join(row)}>".encode().splitlines())
    return line


def _kind(cells: Sequence[str]) -> Kind:
    """By most of the cells, so that a stray word is refused where it stands."""
    if not (cells := [cell for cell in cells if cell.strip() not in NULLS]):
        return Kind.NULLS
    if 2 * len(lists := list(filter(VECTOR.fullmatch, cells))) > len(cells):
        return Kind.VECTORS if any("." in cell for cell in lists) else Kind.INTEGER_LISTS
    if 2 * sum(is_number(cell) or bool(_SHOWN.fullmatch(cell)) for cell in cells) >= len(cells):
        return Kind.NUMBERS
    return Kind.OTHER


def _names_numbers(row: Sequence[str], kinds: Sequence[Kind]) -> bool:
    """Whether a row has words above most of the columns of numbers or vectors."""
    words = [_kind([cell]) is Kind.OTHER for cell in row]
    indexed = not row[0].strip()  # pandas leaves the name of its index blank
    above = [words[n] for n in range(indexed, len(row)) if kinds[n].is_numeric]
    return 2 * sum(above) > len(above)


def _is_header(path: Path, cells: Cells, kinds: Sequence[Kind]) -> bool:
    first, second = cells[0], cells[min(1, len(cells) - 1)]
    numeric = [n for n, kind in enumerate(kinds) if kind.is_numeric]
    if not numeric or _names_numbers(first, kinds):
        return True
    # pandas numbers the columns that have no names, and spectra are headed by their wavelengths.
    places = [n for n in numeric if _INTEGER.fullmatch(first[n])]
    numbers = [int(first[n]) for n in places]
    if len(numbers) < 2 or any(is_number(first[n]) for n in numeric if n not in places):
        if word := next((first[n] for n in numeric if _kind([first[n]]) is Kind.OTHER), None):
            raise InputError(f"{path}: its first line has {word!r} among numbers")
        return False
    whole = all(_INTEGER.fullmatch(second[n]) for n in places)
    if numbers == list(range(len(numbers))):
        goes_on = whole and [int(second[n]) for n in places] == [n + len(places) for n in numbers]
        return not goes_on
    named = any(_kind([first[n]]) is Kind.OTHER for n in numeric)
    if named or (not whole and numbers == sorted(set(numbers))):
        raise InputError(
            f"{path}: its first line may be a header or a row; "
            "begin a header's names with a letter, or write a row's numbers with a point"
        )
    return False


def _names(row: Sequence[str]) -> list[str]:
    names = [row[0].removeprefix("# "), *row[1:]]  # as np.savetxt writes a header
    return [name.strip() or f"Unnamed: {place}" for place, name in enumerate(names)]


def _names_in_title(
    path: Path, title: Sequence[str], dialect: Dialect, header: bool | None
) -> list[str]:
    """R leaves the name of its row names out, and DuckDB then takes the header for a title."""
    cells = title[-1].split(dialect.delimiter) if title and header is None else []
    if len(cells) == dialect.width - 1 > 1:
        return _names(["", *(cell.strip(dialect.quote) for cell in cells)])
    if len(cells) > 1:
        raise InputError(
            f"{path}: the line above its rows has {len(cells):,} cells, not {dialect.width:,}"
        )
    return []
