"""CSV and TSV files, compressed or not. Arrow parses them, a block of lines at a time."""

import gzip
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from eigenstream.core.errors import InputError, LimitError, first_line
from eigenstream.store.formats.base import DoubtError, Source, Spelling, decoding
from eigenstream.store.formats.cells import COMMA_NUMBER, NULLS, THOUSANDS, vectors_in
from eigenstream.store.formats.columns import Kind
from eigenstream.store.formats.dialect import sniff
from eigenstream.store.formats.doubts import not_a_point
from eigenstream.store.formats.limits import check_expansion
from eigenstream.store.formats.tabular import BatchTable
from eigenstream.store.locations import cut_short, expect, reading
from eigenstream.store.text import CODECS, MAX_RECORD

_KIND = "a CSV file"
_BLOCK = 1 << 23
_SAMPLE, _SAMPLE_LINES = 1 << 14, 12  # bytes and lines at least, from which the dialect is told
_TOTAL = re.compile(rb'"?((?:Grand )?Totals?|TOTALS?|Sum|SUM)"?[,;|\t]')
_FAULT = re.compile(r"(?:In CSV column #(\d+): )?(?:CSV parse error: )?Row #(\d+): (.*)")


class CsvTable(BatchTable):
    textual = True

    def __init__(self, source: Source, stated: Spelling) -> None:
        with _opened(source.path) as (file, _):
            sample = _sample(source.path, file, stated.quote)
        self.dialect = dialect = sniff(source.path, sample, stated)
        self.headed, self._stated = dialect.headed, stated
        # One that the user had to point out may be spelled as a row is.
        found = dialect.headed and stated.header is None
        self._header = sample[: dialect.offset].splitlines()[-1] if found else b""
        self._head = len(sample[dialect.offset :].rstrip(b"\r\n"))  # bytes of the sample's rows
        super().__init__(source, pa.schema([(name, pa.string()) for name in dialect.names]))

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return dict(zip(self.dialect.names, self.dialect.kinds, strict=True))

    def number_type(self, name: str) -> np.dtype[Any]:
        return np.dtype(np.float64)

    def is_empty(self) -> bool:
        return not self._head

    def head(self, name: str) -> Any:
        with _opened(self.path, self.dialect.offset) as (file, _):
            self._rows_in(block := file.read(self._head), 0)
        return self._parsed(block, 0, [name], [name]).column(0)

    @property
    def length(self) -> int:
        return sum(count for _, count in self._blocks)

    @cached_property
    def _blocks(self) -> list[tuple[int, int]]:
        """Each block's bytes and rows. One pass finds them, and a shard then starts at its own."""
        rest, rows = b"", 0

        def count(more: bytes) -> tuple[int, int]:
            nonlocal rest, rows
            data = rest + more
            end = _end_of_rows(self.path, data, self.dialect.quote)
            if not more:
                end = len(data.rstrip(b"\r\n"))
                self._check_last(data[:end])
            own = self._rows_in(data[:end], rows) if end else 0
            rest, rows = data[end:], rows + own
            return end, own

        with decoding(self.path, _KIND):
            return list(_overlapped(count, self._text(), threads=1))

    def _text(self) -> Iterator[bytes]:
        """All that follows the header, in pieces. The last is empty."""
        # Each column of a block has a cost, however few its rows.
        size, expanded = min(_BLOCK, max(_BLOCK // 4, len(self.stored) << 14)), 0
        expect(self.path, _BLOCK)
        with _opened(self.path, self.dialect.offset) as (file, stored):
            while more := file.read(size):
                expanded += len(more)
                check_expansion(self.path, expanded, self.selection.max_expansion, stored.tell())
                yield more
        yield b""

    def _check_last(self, line: bytes) -> None:
        if self.headed and len(self.stored) > 1 and (found := _TOTAL.match(line)):
            raise InputError(
                f"{self.path} ends in a line named {found[1].decode()!r}; "
                "remove it, or rename it if it is a row"
            )

    def _rows_in(self, block: bytes, first: int) -> int:
        """Lines are counted with no parsing, if each is one row."""
        octets, dialect = np.frombuffer(block, np.uint8), self.dialect
        ends = np.flatnonzero(octets == ord("\n"))
        starts = np.append(0, ends[ends < len(block) - 1] + 1)
        if len(self.stored) > 1 and self._header:
            for start in starts[octets[starts] == self._header[0]].tolist():
                if block[start : start + len(self._header) + 1].rstrip(b"\r\n") == self._header:
                    raise InputError(f"{self.path} has its header again among its rows; remove it")
        if dialect.quote and dialect.quote.encode() in block:
            quotes = np.flatnonzero(octets == ord(dialect.quote))
            if (split := np.flatnonzero(np.searchsorted(quotes, ends) % 2)).size or dialect.escape:
                return self._quoted_rows(block, first, int(split[0]) if split.size else 0)
        blank = np.isin(octets[starts], list(b"\r\n ")).any()  # as a line that begins so may be
        if blank or (b"\r" in block and block.count(b"\r") != block.count(b"\r\n")):
            return len(self._parsed(block, first, self.stored[:1], ()))
        return len(starts)

    def _quoted_rows(self, block: bytes, first: int, line: int) -> int:
        """A stray quote at `line` would join the rows up to the next one into a cell."""
        separator, lines = self.dialect.separator.encode(), list(filter(None, block.splitlines()))
        apart = all(own.count(separator) == len(self.stored) - 1 > 0 for own in lines)
        if self._stated.quote is not None or not apart:
            return len(self._parsed(block, first, self.stored[:1], ()))
        with suppress(InputError):
            if len(self._parsed(block, first, self.stored[:1], ())) == len(lines):
                return len(lines)
        raise DoubtError(
            f"{self.path}: row {first + line} has a quote that its line does not close; pass "
            "--quote '' if quotes are plain text, or --quote '\"' if a cell has several lines"
        )

    def _batches(self, names: Sequence[str], start: int, parsed: Sequence[str]) -> Iterator[Any]:
        def parse(block: tuple[bytes, int, int]) -> tuple[int, Any]:
            text, first, count = block
            with decoding(self.path, _KIND):
                batch = self._parsed(text, first, names, parsed)
            if len(batch) != count:
                raise cut_short(self.path)
            return first, batch

        return _overlapped(parse, self._blocks_from(start), threads=2)

    def _blocks_from(self, start: int) -> Iterator[tuple[bytes, int, int]]:
        """Each one's text, first row and count of rows."""
        row, offset, blocks = 0, self.dialect.offset, self._blocks
        while blocks and row + blocks[0][1] <= start:
            row, offset, blocks = row + blocks[0][1], offset + blocks[0][0], blocks[1:]
        with _opened(self.path, offset) as (file, _):
            for size, count in blocks:
                if len(block := file.read(size)) < size:
                    raise cut_short(self.path)
                if count:
                    yield block, row, count
                row += count

    def _parsed(self, block: bytes, first: int, names: Sequence[str], parsed: Sequence[str]) -> Any:
        dialect = self.dialect
        numbers = {name for name in parsed if self.kinds[name] is Kind.NUMBERS or len(parsed) > 1}
        types = dict.fromkeys(names, pa.string()) | dict.fromkeys(numbers, pa.float64())
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block if block.endswith((b"\n", b"\r")) else block + b"\n"),
                pyarrow.csv.ReadOptions(
                    column_names=self.stored, use_threads=False, block_size=len(block) + 1
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.separator,
                    quote_char=dialect.quote or False,
                    escape_char=dialect.escape or False,
                    newlines_in_values=True,
                    ignore_empty_lines=len(self.stored) > 1,  # in one column, they are nulls
                    invalid_row_handler=lambda row: "error" if row.text.strip(" ") else "skip",
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=types | dict.fromkeys(numbers & dialect.flags, pa.bool_()),
                    include_columns=names,
                    null_values=NULLS,
                    decimal_point=dialect.decimal,
                ),
            )
        except pa.ArrowInvalid as error:
            raise self._fault(first_line(error), first) from error
        columns = [own.chunk(0) if own.num_chunks == 1 else own.combine_chunks() for own in table]
        for place, name in enumerate(names):
            if name in numbers:
                continue
            columns[place] = pc.if_else(pc.equal(columns[place], ""), None, columns[place])
            if name in parsed:
                columns[place] = self._vectors(columns[place], name, first)
        return pa.record_batch(columns, names=list(names))

    def pointed(self, name: str, cells: Any) -> Any:
        if self.kinds[name] is Kind.OTHER or self._stated.decimal == ".":
            return cells
        wrong = THOUSANDS if self._stated.decimal else COMMA_NUMBER
        if found := cells.filter(pc.match_substring_regex(cells, wrong))[:1].to_pylist():
            raise self._not_a_number(str(self.path), found[0], name)
        commas = pc.match_substring_regex(cells, COMMA_NUMBER)
        return pc.if_else(commas, pc.replace_substring(cells, ",", "."), cells)

    def _vectors(self, cells: Any, name: str, first: int) -> Any:
        try:
            return vectors_in(cells)
        except pa.ArrowInvalid as error:
            if (row := pc.index(pc.match_substring(cells, "..."), True).as_py()) >= 0:
                cause = f"row {first + row} was shortened with '...'; save vectors with tolist()"
            else:
                cause = f"column {name!r} holds more than vectors: {first_line(error)[:100]}"
            raise InputError(f"{self.path}: {cause}") from error

    def _fault(self, message: str, first: int) -> InputError:
        if not (found := _FAULT.fullmatch(message)):
            return InputError(f"{self.path} is damaged, or is not a CSV file: {message[:200]}")
        place, cause = f"{self.path}: row {first + int(found[2]) - 1}", found[3]
        if uneven := re.match(r"Expected (\d+) columns, got (\d+)", cause):
            return InputError(f"{place} has {uneven[2]} cells, not {uneven[1]}")
        if found[1] is None or "invalid value" not in cause:
            return InputError(f"{place} is not UTF-8 text; save the file as UTF-8")
        cell = cause.partition("invalid value ")[2][1:-1]
        return self._not_a_number(place, cell, self.stored[int(found[1])])

    def _not_a_number(self, place: str, cell: str, name: str) -> InputError:
        if not self._stated.decimal and re.match(COMMA_NUMBER, cell):
            return not_a_point(place, cell)
        marked = "," in cell or ("." in cell and self._stated.decimal == ",")
        hint = "; write one decimal mark, and no mark for thousands" if marked else ""
        return InputError(
            f"{place} has {cell[:60]!r} in column {name!r}, which is not a number{hint}"
        )


def _overlapped[T, R](call: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """`call` of each item, in order. It runs on other threads while this one inflates the next."""
    pool, begun = ThreadPoolExecutor(threads, "eigenstream-parse"), deque[Future[R]]()
    try:
        for item in items:
            begun.append(pool.submit(call, item))
            if len(begun) > threads:
                yield begun.popleft().result()
        while begun:
            yield begun.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def _opened(path: Path, offset: int = 0) -> Iterator[tuple[Any, Any]]:
    """The text from an offset on, and the file as it is stored."""
    with reading(path) as stored, decoding(path, _KIND):
        if not (codec := CODECS.get(path.suffix.lower())):
            stored.seek(offset)
            yield stored, stored
            return
        # Arrow inflates in larger steps than Python does, and so faster.
        with pa.input_stream(stored, "gzip") if codec is gzip.open else codec(stored) as file:
            while offset and (passed := len(file.read(min(offset, _BLOCK)))):
                offset -= passed
            yield file, stored


def _sample(path: Path, file: BinaryIO, quote: str | None) -> bytes:
    data = b""
    while more := file.read(max(_SAMPLE, len(data) // 2)):
        data += more
        lines = data[: _end_of_rows(path, data, '"' if quote is None else quote)]
        if len(more) >= _SAMPLE and (
            len(lines.splitlines()) >= _SAMPLE_LINES or len(lines) > _BLOCK
        ):
            return lines
    return data.rstrip(b"\r\n") + b"\n"


def _end_of_rows(path: Path, data: bytes, quote: str) -> int:
    """Where the last line that is not blank begins, or the row that it is a part of."""
    newline = b"\n" if b"\n" in data else b"\r"
    last = end = data.rfind(newline, 0, len(data.rstrip(b"\r\n"))) + 1
    if quote and (mark := quote.encode()) in data:
        quotes = int(np.count_nonzero(np.frombuffer(data, np.uint8, end) == ord(mark)))
        while quotes % 2:
            earlier = data.rfind(newline, 0, end - 1) + 1
            quotes, end = quotes - data.count(mark, earlier, end), earlier
    if len(data) - last > MAX_RECORD:
        raise LimitError(f"{path} has a line longer than the limit of {MAX_RECORD:,} bytes")
    return end if len(data) - end <= MAX_RECORD else last  # a quote that never closes is an inch
