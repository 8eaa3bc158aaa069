"""CSV and TSV files, compressed or not. Arrow parses them, a block of lines at a time."""

import gzip
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from eigenstream.core.errors import InputError, LimitError, first_line
from eigenstream.store.formats.base import Source, cut_short, decoding
from eigenstream.store.formats.columns import Kind
from eigenstream.store.formats.heading import NULLS, read_heading
from eigenstream.store.formats.limits import check_expansion
from eigenstream.store.formats.tabular import BatchTable
from eigenstream.store.locations import expect, reading
from eigenstream.store.text import CODECS, MAX_RECORD

_BLOCK = 1 << 23
_SAMPLE, _SAMPLE_LINES = 1 << 14, 12  # bytes and lines at least, from which the dialect is told
_FAULT = re.compile(r"(?:In CSV column #(\d+): )?(?:CSV parse error: )?Row #(\d+): (.*)")


class CsvTable(BatchTable):
    """`header` says whether the first line names the columns, where that is known."""

    textual = True

    def __init__(self, source: Source, header: bool | None = None) -> None:
        with _opened(source.path) as (file, _):
            self._sample = _sample(source.path, file)
        self._heading = heading = read_heading(source.path, self._sample, header)
        self.dialect, self.headed = heading.dialect, heading.headed
        super().__init__(source, pa.schema([(name, pa.string()) for name in heading.names]))

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return dict(zip(self._heading.names, self._heading.kinds, strict=True))

    def number_type(self, name: str) -> np.dtype[Any]:
        return np.dtype(np.float64)

    def is_empty(self) -> bool:
        return self._heading.empty

    def head(self, name: str) -> Any:
        return self._parsed(self._sample[self._heading.offset :], 0, [name], [name]).column(0)

    @property
    def length(self) -> int:
        return sum(count for _, count in self._blocks)

    @cached_property
    def _blocks(self) -> list[tuple[int, int]]:
        """Each block's bytes and rows. One pass finds them, and a shard then starts at its own."""
        blocks, rest, expanded, rows = list[tuple[int, int]](), b"", 0, 0
        expect(self.path, _BLOCK)
        with _opened(self.path, self._heading.offset) as (file, stored):
            while True:
                more = file.read(_BLOCK)
                expanded += len(more)
                check_expansion(self.path, expanded, self.max_expansion, stored.tell())
                data = rest + more
                end = _end_of_rows(self.path, data) if more else len(data.rstrip(b"\r\n"))
                if end:
                    blocks.append((end, self._rows_in(data[:end], rows)))
                    rows += blocks[-1][1]
                if not more:
                    return blocks
                rest = data[end:]

    def _rows_in(self, block: bytes, first: int) -> int:
        """Lines are counted with no parsing, if each is one row."""
        octets, dialect = np.frombuffer(block, np.uint8), self.dialect
        ends, quotes = (np.flatnonzero(octets == ord(mark)) for mark in ("\n", dialect.quote))
        starts = np.append(0, ends + 1)
        starts = starts[starts < len(block)]
        blank = np.isin(octets[starts], list(b"\r\n ")).any()  # as a line that begins so may be
        split = len(quotes) and (dialect.escape or (np.searchsorted(quotes, ends) % 2).any())
        returns = np.count_nonzero(octets == ord("\r")) - np.count_nonzero(
            octets[ends - 1] == ord("\r")
        )
        if blank or split or returns:
            return len(self._parsed(block, first, self.stored[:1], ()))
        return len(starts)

    def _batches(self, names: Sequence[str], start: int, parsed: Sequence[str]) -> Iterator[Any]:
        row, offset, blocks = 0, self._heading.offset, self._blocks
        while blocks and row + blocks[0][1] <= start:
            row, offset, blocks = row + blocks[0][1], offset + blocks[0][0], blocks[1:]
        with _opened(self.path, offset) as (file, _):
            for size, count in blocks:
                if len(block := file.read(size)) < size:
                    raise cut_short(self.path)
                if count and len(batch := self._parsed(block, row, names, parsed)) != count:
                    raise cut_short(self.path)
                if count:
                    yield row, batch
                row += count

    def _parsed(self, block: bytes, first: int, names: Sequence[str], parsed: Sequence[str]) -> Any:
        numbers = {name for name in parsed if self.kinds[name] is Kind.NUMBERS or len(parsed) > 1}
        types = {name: pa.float64() if name in numbers else pa.string() for name in names}
        try:
            table = pyarrow.csv.read_csv(
                pa.py_buffer(block if block.endswith((b"\n", b"\r")) else block + b"\n"),
                pyarrow.csv.ReadOptions(
                    column_names=self.stored, use_threads=False, block_size=len(block) + 1
                ),
                self.dialect.parse_options(),
                pyarrow.csv.ConvertOptions(
                    column_types=types,
                    include_columns=names,
                    null_values=NULLS,
                    decimal_point=self.dialect.decimal,
                ),
            )
        except pa.ArrowInvalid as error:
            raise self._fault(first_line(error), first) from error
        columns = [own.chunk(0) if own.num_chunks == 1 else own.combine_chunks() for own in table]
        for place, name in enumerate(names):
            if name not in parsed:
                columns[place] = pc.if_else(pc.equal(columns[place], ""), None, columns[place])
            elif name not in numbers:
                columns[place] = self._vectors(columns[place], name, first)
        return pa.record_batch(columns, names=list(names))

    def _vectors(self, cells: Any, name: str, first: int) -> Any:
        """Cells such as [1, 2] from a list, [1. 2.] from NumPy and {1,2} from PostgreSQL."""
        inner = pc.ascii_trim(cells, "[](){} \t\r\n")
        absent = pc.is_in(pc.utf8_slice_codeunits(inner, 0, 8), pa.array(NULLS))
        inner = pc.if_else(absent, None, inner) if absent.true_count else inner
        try:
            return _lists(inner)
        except pa.ArrowInvalid as error:
            if (row := pc.index(pc.match_substring(inner, "..."), True).as_py()) >= 0:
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
        value, name = cause.partition("invalid value ")[2][:60], self.stored[int(found[1])]
        hint = "; write one decimal mark, and no mark for thousands" if "," in value else ""
        return InputError(f"{place} has {value} in column {name!r}, which is not a number{hint}")


def _lists(cells: Any) -> Any:
    """Most often a comma and a space part the numbers, and then none needs trimming."""
    if pc.any(pc.match_substring(cells[:1], ", ")).as_py():
        with suppress(pa.ArrowInvalid):
            return pc.split_pattern(cells, ", ").cast(pa.list_(pa.float64()))
    commas = pc.any(pc.match_substring(cells, ",")).as_py()
    words = pc.split_pattern(cells, ",") if commas else pc.ascii_split_whitespace(cells)
    values = pc.ascii_trim_whitespace(words.flatten()).cast(pa.float64())
    return pa.ListArray.from_arrays(words.offsets, values, mask=words.is_null())


@contextmanager
def _opened(path: Path, offset: int = 0) -> Iterator[tuple[Any, Any]]:
    """The text from an offset on, and the file as it is stored."""
    with reading(path) as stored, decoding(path, "a CSV file"):
        if not (codec := CODECS.get(path.suffix.lower())):
            stored.seek(offset)
            yield stored, stored
            return
        # Arrow inflates in larger steps than Python does, and so faster.
        with pa.input_stream(stored, "gzip") if codec is gzip.open else codec(stored) as file:
            while offset and (passed := len(file.read(min(offset, _BLOCK)))):
                offset -= passed
            yield file, stored


def _sample(path: Path, file: BinaryIO) -> bytes:
    data = b""
    while more := file.read(max(_SAMPLE, len(data) // 2)):
        data += more
        lines = data[: _end_of_rows(path, data)]
        if len(more) >= _SAMPLE and (
            len(lines.splitlines()) >= _SAMPLE_LINES or len(lines) > _BLOCK
        ):
            return lines
    return data.rstrip(b"\r\n") + b"\n"


def _end_of_rows(path: Path, data: bytes) -> int:
    """Where the last line that is not blank begins, or the row that it is a part of."""
    newline = b"\n" if b"\n" in data else b"\r"
    last = end = data.rfind(newline, 0, len(data.rstrip(b"\r\n"))) + 1
    if b'"' in data:
        quotes = data.count(b'"', 0, end)
        while quotes % 2:
            earlier = data.rfind(newline, 0, end - 1) + 1
            quotes, end = quotes - data.count(b'"', earlier, end), earlier
    if len(data) - last > MAX_RECORD:
        raise LimitError(f"{path} has a line longer than the limit of {MAX_RECORD:,} bytes")
    return end if len(data) - end <= MAX_RECORD else last  # a quote that never closes is an inch
